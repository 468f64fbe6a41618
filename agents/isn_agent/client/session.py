"""The rank's side of ISN: announce flows to the local agent, and move and pace them as told.

The rank's own thread only leaves notes. A background thread does the talking and the connecting,
so a slow or absent agent costs the rank nothing, and it lifts every rate whose lease has lapsed.
"""

import logging
import math
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from weakref import WeakSet

from isn_agent.client.link import AgentLink
from isn_agent.flows.activity import BUSY_TICK_SECONDS, IDLE_TICK_SECONDS
from isn_agent.flows.flow import Flow
from isn_agent.flows.usage import RankClock
from isn_agent.linux.egress import CURE, RouteChanges, Routes
from isn_agent.protocol import MAX_ENTRIES, Message
from isn_agent.settings import agent_path, enforcement, may_steer
from isn_agent.tcp import sockets
from isn_agent.tcp.announced import AnnouncedFlow
from isn_common.rate_limit import RateLimit

log = logging.getLogger(__name__)

_RECONNECT_SECONDS = 0.5


def _leave_to_the_parent() -> None:
    """A forked child has no background thread, and may have copied a lock that was held."""
    for session in _sessions:
        session._running = False
        session._lock = threading.Lock()


_sessions: "WeakSet[Session]" = WeakSet()
os.register_at_fork(after_in_child=_leave_to_the_parent)


class Session:
    """The flows of one rank. With `reconnects`, the rank follows `shares` to new connections.

    One that is `dormant` costs nothing, and ignores all calls until `start`.
    """

    def __init__(
        self, job: str, weight: float = 1.0, reconnects: bool = False, dormant: bool = False
    ) -> None:
        if not 0 < weight < math.inf:
            raise ValueError(f"weight must be a positive number, not {weight}")
        self._enforce = enforcement()
        steers = may_steer()
        #: For each flow so far, the time from its first use to its path being ready.
        self.confirm_seconds: list[float] = []
        #: Set by the rank, while it is inside a collective.
        self.in_operation = False
        #: Set by the rank, to have its time reported.
        self.clock: RankClock | None = None
        #: The sockets whose `shares` have changed.
        self.movable: set[socket.socket] = set()
        #: Set by the rank. The background thread calls it when `movable` gains a socket.
        self.on_movable: Callable[[], None] = lambda: None
        self._common = {
            "job": str(job),
            "weight": float(weight),
            "can_pin": self._enforce.paths,
            "can_pace": self._enforce.rates,
            "can_reconnect": self._enforce.paths and steers and reconnects,
        }
        self._path = agent_path()
        self._flows: dict[str, Flow] = {}
        self._by_socket: dict[socket.socket, AnnouncedFlow] = {}
        #: Flows whose NIC has yet to be checked. Only those that pass are in `_flows`.
        self._unchecked: list[AnnouncedFlow] = []
        self._warned_of_detour = False
        self._warned_of_kernel = False
        self._current: set[socket.socket] = set()
        self._lock = threading.Lock()
        self._link: AgentLink | None = None
        self._lease_end = 0.0
        self._connect_at = 0.0
        self._sample_at = 0.0
        self._totals_limit = RateLimit(per_second=1, burst=1)
        self._running = False
        self._thread = threading.Thread(target=self._run, name="isn-client", daemon=True)
        if not dormant:
            self.start()

    def start(self) -> None:
        if any(self._enforce) and not self._thread.ident:
            self._running = True
            self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            self._thread.start()
            _sessions.add(self)

    def begin(
        self,
        collective: str,
        phase: int,
        sizes: Mapping[socket.socket, int],
        spares: Sequence[socket.socket] = (),
    ) -> None:
        """Say that these sockets are about to send these many bytes, and the others are done.

        `spares` are bound sockets over which a lone flow may be striped; see `shares`.
        """
        if not self._running:
            return
        with self._lock:
            for sock in self._current - sizes.keys():
                if flow := self._by_socket.get(sock):
                    flow.watch.finish()
            news = self._current != sizes.keys()
            self._current = set(sizes)
            for sock, size in sizes.items():
                facts = {"collective": collective, "phase": phase, "size_bytes": int(size)}
                news |= self._wake(sock, spares, facts)
            if news:
                self._ring()

    def announce(self, sock: socket.socket, facts: Message) -> None:
        """Say that a socket is about to send."""
        with self._lock:
            if self._running and self._wake(sock, (), facts):
                self._ring()

    def hold(self, fields: Message) -> Flow:
        """Ask for the port of a connection whose socket, if it has one, stays with the caller."""
        flow = Flow(self._common | fields | {"can_pace": False, "can_reconnect": True})
        with self._lock:
            if self._running and self._enforce.paths:
                self._flows[flow.intent["id"]] = flow
                self._connect_at = 0.0
                self._ring()
            else:
                flow.give_up("the client is closed, or ISN_ENFORCE rules out paths")
        return flow

    def change(self, action: Callable[[], None]) -> None:
        """Change a flow, and have the agent told."""
        with self._lock:
            if self._running:
                action()
                self._ring()

    def shares(self, sock: socket.socket) -> dict[socket.socket, float]:
        """Return how to divide a flow among its sockets from now on; they are paced to match."""
        with self._lock:
            if not (flow := self._by_socket.get(sock)):
                return {sock: 1.0}
            self.movable.discard(sock)
            shares = flow.switch()
            flow.pace(time.monotonic() < self._lease_end)
            return shares

    def close(self) -> None:
        """Withdraw every flow, and leave its socket unpaced."""
        with self._lock:
            if not self._running:
                return
            self._running = False
            self._ring()
        self._thread.join()
        os.close(self._bell)

    def _ring(self) -> None:
        self._sample_at = 0.0
        os.eventfd_write(self._bell, 1)

    def _wake(self, sock: socket.socket, spares: Sequence[socket.socket], facts: Message) -> bool:
        """Mark a socket busy, and tell whether that is news to the agent."""
        now = time.monotonic()
        if not (flow := self._by_socket.get(sock)):
            try:
                flow = AnnouncedFlow(sock, spares, self._common, now)
            except sockets.NoCountersError as error:
                if not self._warned_of_kernel:
                    self._warned_of_kernel = True
                    log.warning("ISN: running unplanned: %s", error)
                return False
            except OSError:
                return False  # the peer is gone, as the rank will find when it sends
            self._by_socket[sock] = flow
            self._unchecked.append(flow)
        flow.describe(facts)
        flow.watch.wake(now)
        return flow.uses_its_nic is not False and flow.has_news

    def _run(self) -> None:
        route_changes = RouteChanges()
        try:
            while self._running:
                poll = select.poll()
                with self._lock:
                    self._turn(time.monotonic(), route_changes)
                    for flow in self._by_socket.values():
                        for sock, _ in flow.dialling.values():
                            poll.register(sock, select.POLLOUT)
                poll.register(self._bell, select.POLLIN)
                if self._link:
                    poll.register(self._link.sock, select.POLLIN)
                poll.poll(max(0.0, self._sample_at - time.monotonic()) * 1000)
                with suppress(BlockingIOError):
                    os.eventfd_read(self._bell)
        finally:
            route_changes.close()
            with self._lock:
                self._disconnect("the client is closed")
                for each in self._flows.values():
                    each.end()

    def _turn(self, now: float, route_changes: RouteChanges) -> None:
        if now >= self._sample_at:
            self._sample(now)
        if route_changes.happened():
            self._unchecked = list(self._by_socket.values())
        ended = [key for key, flow in self._flows.items() if flow.ended]
        for key in ended:
            del self._flows[key]
        ended += self._check_nics()
        try:
            if self._link is None and now >= self._connect_at:
                self._connect_at = now + _RECONNECT_SECONDS
                self._link = AgentLink(self._path)
            for message in self._link.receive() if self._link else ():
                self._take(message, now)
            self._follow(now)
            if self._link:
                self._link.send(*self._news(ended), *self._totals(now))
        except OSError as error:
            if self._link:
                log.warning("ISN: running unplanned: %s", error)
            self._disconnect(f"no agent at {self._path}")
            self._follow(now)

    def _check_nics(self) -> list[str]:
        """Admit the flows that leave by their address's NIC. Return those that no longer do."""
        routes = Routes()
        withdrawn = []
        for flow in self._unchecked:
            if flow.ended:
                continue
            key = flow.intent["id"]
            cause = routes.detour(flow.ends, flow.selectors)
            flow.uses_its_nic = cause is None
            if cause is None:
                self._flows[key] = flow
                continue
            flow.give_up(cause)
            if self._flows.pop(key, None):
                withdrawn.append(key)
            if self._link and not self._warned_of_detour and not routes.is_local(flow.ends.dst):
                self._warned_of_detour = True
                log.warning("ISN: a flow runs unplanned: %s; %s", cause, CURE)
        self._unchecked = []
        return withdrawn

    def _sample(self, now: float) -> None:
        """Update each socket's activity, and end the flows of those that have closed."""
        tick = IDLE_TICK_SECONDS
        for sock, flow in list(self._by_socket.items()):
            try:
                if not flow.sample(now, self.in_operation).idle:
                    tick = BUSY_TICK_SECONDS
            except OSError:
                self._by_socket.pop(sock).end()
                self.movable.discard(sock)
        self._sample_at = now + tick

    def _follow(self, now: float) -> None:
        """Bring the sockets' connections and rates into line with their assignments."""
        for flow in self._by_socket.values():
            flow.dial(now)
            flow.pace(now < self._lease_end)
            if flow.may_switch and flow.sock not in self.movable:
                self.movable.add(flow.sock)
                self.on_movable()
            if flow.began is not None and flow.stripe and flow.connected:
                self.confirm_seconds.append(now - flow.began)
                flow.began = None

    def _news(self, ended: list[str]) -> list[Message]:
        changed = [(key, flow) for key, flow in self._flows.items() if flow.has_news]
        messages: list[Message] = [{"withdrawn": ended}] if ended else []
        for start in range(0, len(changed), MAX_ENTRIES):
            part = changed[start : start + MAX_ENTRIES]
            intents = [flow.intent for _, flow in part if flow.reported is None]
            activity = [{"id": key, **flow.activity._asdict()} for key, flow in part]
            messages.append({"intents": intents, "activity": activity})
        for _, flow in changed:
            flow.reported = flow.activity
        return messages

    def _totals(self, now: float) -> list[Message]:
        if not self._totals_limit.take(now):
            return []
        usage = [{"id": f.intent["id"], **f.meter.totals()} for f in self._by_socket.values()]
        parts = range(0, len(usage), MAX_ENTRIES)
        messages: list[Message] = [{"usage": usage[at : at + MAX_ENTRIES]} for at in parts]
        return [*messages, {"ranks": [self.clock.totals()]}] if self.clock else messages

    def _take(self, message: Message, now: float) -> None:
        if "error" in message:
            raise OSError(message["error"])
        if "lease_seconds" in message:
            self._lease_end = now + message["lease_seconds"]
        for assignment in message.get("assignments", ()):
            if flow := self._flows.get(assignment["id"]):
                flow.take(assignment)
        if rejections := message.get("rejections"):
            count = len(rejections)
            cause = rejections[0]["reason"]
            log.warning("ISN: %d flows run unplanned: %s", count, cause)
            for rejection in rejections:
                if flow := self._flows.get(rejection["id"]):
                    flow.reason = rejection["reason"]
                    flow.decided.set()

    def _disconnect(self, reason: str) -> None:
        if self._link:
            sockets.hang_up(self._link.sock)
        self._link = None
        self._lease_end = 0.0
        for flow in self._flows.values():
            flow.give_up(reason)
