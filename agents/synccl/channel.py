"""The sending side: the connections that carry one kind of operation to one peer."""

import math
import socket
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice


@dataclass(eq=False)
class Outbound:
    """One connection, and the buffers that the kernel has yet to take."""

    sock: socket.socket
    peer: int
    share: float
    queue: deque[memoryview] = field(default_factory=deque)
    #: Bytes given to it so far, divided by its share.
    clock: float = 0.0

    def flush(self) -> bool:
        """Write what the kernel will take, and tell whether that was everything."""
        queue = self.queue
        while queue:
            try:
                sent = self.sock.sendmsg(islice(queue, 64), (), socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return False
            while queue and sent >= len(queue[0]):
                sent -= len(queue.popleft())
            if sent:
                queue[0] = queue[0][sent:]
                return False
        return True


class Channel(list[Outbound]):
    """Deals slices to its connections in proportion to their shares."""

    def __init__(self) -> None:
        super().__init__()
        #: Bound sockets that ISN may ask for stripes on. They connect when first given a share.
        self.spares: list[socket.socket] = []

    def set_shares(self, shares: Mapping[socket.socket, float]) -> None:
        if any(outbound.share != shares.get(outbound.sock, 0.0) for outbound in self):
            for outbound in self:
                outbound.share = shares.get(outbound.sock, 0.0)
                outbound.clock = 0.0 if outbound.share else math.inf

    def enqueue(self, header: bytes, payload: memoryview) -> Outbound:
        outbound = min(self, key=lambda connection: connection.clock)
        outbound.clock += len(payload) / outbound.share
        outbound.queue += (memoryview(header), payload)
        return outbound
