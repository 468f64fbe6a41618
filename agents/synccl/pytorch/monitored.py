"""A barrier that names the ranks which did not come. Its errors begin as Gloo's do."""

from concurrent.futures import wait

import numpy as np

from synccl.engine import Engine
from synccl.errors import CommunicationError

#: PyTorch's own tags have 32 bits.
_TAG = 1 << 62


def monitored_barrier(engine: Engine, seconds: float, wait_all_ranks: bool) -> None:
    """Rank 0 hears from all others within the time, and answers them. A failure ends the group."""
    nothing = np.empty(0, np.uint8)
    if engine.rank:
        try:
            engine.post(True, nothing, 0, _TAG).result()
            engine.post(False, nothing, 0, _TAG, seconds).result()
        except CommunicationError as error:
            raise CommunicationError(
                f"Rank {engine.rank} successfully reached monitoredBarrier, but received errors "
                f"while waiting for send/recv from rank 0: {error}"
            ) from None
        return

    others = range(1, engine.size)
    heard = {rank: engine.post(False, nothing, rank, _TAG, seconds) for rank in others}
    wait(heard.values(), seconds)
    missing = [rank for rank in others if not heard[rank].done() or heard[rank].exception()]
    if not missing and (seconds > 0 or not others):
        for answer in [engine.post(True, nothing, rank, _TAG) for rank in others]:
            answer.result()
        return
    if seconds <= 0:
        cause = "Rank 0 timed out in monitoredBarrier after 0 ms"
    else:
        who = f"Ranks {', '.join(map(str, missing))}" if wait_all_ranks else f"Rank {missing[0]}"
        cause = f"{who} failed to pass monitoredBarrier in {seconds * 1000:.0f} ms"
    errors = [each.exception() for each in heard.values() if each.done() and each.exception()]
    engine.close(cause)
    raise CommunicationError(f"{cause}: {errors[0]}" if errors else cause)
