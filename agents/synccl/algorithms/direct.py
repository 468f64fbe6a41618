"""For data that differs from pair to pair, and so gains nothing from passing through others."""

from collections.abc import Mapping

from synccl.arrays import Array
from synccl.net.schedule import Schedule
from synccl.net.wire import Pattern


def exchange(
    schedule: Schedule,
    pattern: Pattern,
    outgoing: Mapping[int, Array],
    incoming: Mapping[int, Array],
) -> list[Array]:
    """Send flat arrays to some ranks and fill others from them, all at once. Return the buffers."""
    rank = schedule.rank
    sources = {peer: schedule.buffer(len(array)) for peer, array in outgoing.items()}
    targets = {peer: schedule.buffer(len(array)) for peer, array in incoming.items()}
    if rank in sources and rank in targets:
        schedule.copy(sources[rank], targets[rank])
    # Each rank starts with the one after it, so that they do not all start with the same.
    peers = sorted(sources.keys() - {rank}, key=lambda peer: (peer < rank, peer))
    schedule.use(pattern, {peer: len(sources[peer]) for peer in peers})
    for peer in peers:
        schedule.send(peer, 0, sources[peer])
    for peer in targets.keys() - {rank}:
        schedule.expect(peer, 0, targets[peer])
    return [*outgoing.values(), *incoming.values()]
