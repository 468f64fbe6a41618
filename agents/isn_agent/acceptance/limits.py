"""The most that an agent sends, whatever the controller asks."""

from isn.v1 import acceptance_pb2 as pb

MAX_TRANSFERS = 4096
_MAX_SECONDS = 60
_MAX_PACKETS = 100_000


def check_round(round_: pb.Round, most_transfers: int = MAX_TRANSFERS) -> None:
    too_much = round_.packets > _MAX_PACKETS or len(round_.transfers) > most_transfers
    if too_much or not 0 < round_.seconds <= _MAX_SECONDS:
        raise OSError("the round is beyond the agent's limits")
