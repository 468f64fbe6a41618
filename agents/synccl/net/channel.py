"""The sending side: the connections that carry one pattern of traffic to one peer."""

import math
import socket
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice

from synccl.net.sizes import SmoothedSize
from synccl.net.wire import Pattern


@dataclass(eq=False)
class Outbound:
    """One connection, and the buffers that the kernel has yet to take."""

    sock: socket.socket
    peer: int
    pattern: Pattern
    share: float = 0.0
    #: Headers and payloads, in turn.
    queue: deque[memoryview] = field(default_factory=deque)
    #: Bytes given to it so far, divided by its share.
    clock: float = 0.0
    #: It closes once its queue has left.
    leaving: bool = False

    def take_back(self) -> list[tuple[memoryview, memoryview]]:
        """Remove and return the queued slices but the first, which may have begun to leave."""
        slices = []
        while len(self.queue) > 2:
            payload = self.queue.pop()
            slices.append((self.queue.pop(), payload))
        return slices[::-1]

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

    def __init__(self, first: Iterable[Outbound]) -> None:
        super().__init__(first)
        for outbound in self:
            outbound.share = 1 / len(self)
        #: The connections that it began with. Each is a flow to ISN, and stays open.
        self.homes = [outbound.sock for outbound in self]
        #: Bound sockets that ISN may ask for stripes on. They connect when first given a share.
        self.spares: list[socket.socket] = []
        self.size = SmoothedSize()

    def set_shares(self, shares: Mapping[socket.socket, float]) -> None:
        """Divide by these shares from now on, the slices that are still waiting included."""
        if any(outbound.share != shares.get(outbound.sock, 0.0) for outbound in self):
            waiting = [each for outbound in self for each in outbound.take_back()]
            for outbound in self:
                outbound.share = shares.get(outbound.sock, 0.0)
                outbound.clock = 0.0 if outbound.share else math.inf
            for header, payload in waiting:
                self.enqueue(header, payload)

    def enqueue(self, header: memoryview, payload: memoryview) -> Outbound:
        outbound = min(self, key=lambda connection: connection.clock)
        outbound.clock += len(payload) / outbound.share
        outbound.queue += (header, payload)
        return outbound
