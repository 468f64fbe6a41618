"""For data that differs from pair to pair, and so gains nothing from passing through others."""

from collections.abc import Mapping

from synccl.arrays import Array
from synccl.net.steps import Steps
from synccl.net.wire import Pattern


def exchange(
    steps: Steps, pattern: Pattern, outgoing: Mapping[int, Array], incoming: Mapping[int, Array]
) -> None:
    """Send flat arrays to some ranks and fill others from them, all at once."""
    rank = steps.rank
    if rank in outgoing and rank in incoming:
        incoming[rank][:] = outgoing[rank]
    # Each rank starts with the one after it, so that they do not all start with the same.
    peers = sorted(outgoing.keys() - {rank}, key=lambda peer: (peer < rank, peer))
    steps.use(pattern, {peer: outgoing[peer].nbytes for peer in peers})
    for peer in peers:
        steps.send(peer, 0, outgoing[peer])
    for peer in incoming.keys() - {rank}:
        steps.expect(peer, 0, incoming[peer])
    steps.finish()
