"""The rank's side of ISN: announce sockets to the local agent, and pace them as told.

The rank's own thread only leaves notes. A background thread does the talking, so a slow or absent
agent costs the rank nothing, and it lifts every rate whose lease has lapsed.
"""

import logging
import os
import select
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from isn_agent import tcp
from isn_agent.activity import Activity, Watch
from isn_agent.link import AgentLink
from isn_agent.protocol import DEFAULT_SOCKET, MAX_ENTRIES, Message

log = logging.getLogger(__name__)

_BUSY_TICK, _IDLE_TICK, _RECONNECT_SECONDS = 0.03, 0.1, 0.5
#: TCP takes seconds to recover from a cap near zero.
_MIN_STRIPE_BPS = 250e3
#: The values of ISN_ENFORCE, as (paths, rates).
ENFORCE = {
    "both": (True, True),
    "paths": (True, False),
    "rates": (False, True),
    "none": (False, False),
}


def launcher_job() -> str | None:
    """Return the job id that the user or the launcher set, if any."""
    names = ("ISN_JOB", "SLURM_JOB_ID", "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "PBS_JOBID")
    return next(
        (job for name in names if (job := os.environ.get(name, "")) not in ("", "none")), None
    )


@dataclass(eq=False)
class _Flow:
    sock: socket.socket
    #: By port: the flow's own socket, and those that are set aside for stripes.
    socks: dict[int, socket.socket]
    intent: Message
    watch: Watch
    began: float | None
    #: What the agent knows: None until it has the intent as it stands.
    reported: Activity | None = None
    assigned_bps: float | None = None
    #: Shares by port: as last confirmed, and as the rank is sending now.
    assigned_shares: dict[int, float] | None = None
    shares: dict[int, float] = field(default_factory=dict)
    applied_bps: dict[int, float] = field(default_factory=dict)

    def progress(self) -> tcp.Progress:
        if len(self.socks) == 1:
            return tcp.progress(self.sock)
        return tcp.Progress(*map(sum, zip(*map(tcp.progress, self.socks.values()), strict=True)))

    def pace(self, total_bps: float | None) -> None:
        wanted = (
            {
                port: max(share * total_bps, min(total_bps, _MIN_STRIPE_BPS))
                for port, share in self.shares.items()
            }
            if total_bps
            else {}
        )
        if wanted != self.applied_bps:
            for port in wanted.keys() | self.applied_bps.keys():
                with suppress(OSError):  # closed; the next sample withdraws it
                    tcp.pace(self.socks[port], wanted.get(port))
            self.applied_bps = wanted


class AgentClient:
    """The flows of one rank."""

    def __init__(self, job: str, weight: float = 1.0) -> None:
        enforce = os.environ.get("ISN_ENFORCE") or "both"
        if enforce not in ENFORCE:
            raise ValueError(f"ISN_ENFORCE is {enforce!r}; use one of {', '.join(ENFORCE)}")
        can_pin, can_pace = ENFORCE[enforce]
        #: For each flow so far, the time from its first use to its path being confirmed.
        self.confirm_seconds: list[float] = []
        #: Set by the rank, while it is inside a collective.
        self.in_operation = False
        self._common = {
            "job": str(job),
            "weight": float(weight),
            "can_pin": can_pin,
            "can_pace": can_pace,
        }
        self._path = os.environ.get("ISN_AGENT") or DEFAULT_SOCKET
        self._flows: dict[socket.socket, _Flow] = {}
        self._by_id: dict[str, _Flow] = {}
        self._current: set[socket.socket] = set()
        self._lock = threading.Lock()
        self._link: AgentLink | None = None
        self._lease_end = self._connect_at = self._sample_at = 0.0
        self._running = can_pin or can_pace
        self._thread = threading.Thread(target=self._run, name="isn-client", daemon=True)
        if self._running:
            self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            self._thread.start()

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
        now = time.monotonic()
        with self._lock:
            for sock in self._current - sizes.keys():
                if flow := self._flows.get(sock):
                    flow.watch.finish()
            news = self._current != sizes.keys()
            self._current = set(sizes)
            for sock, size in sizes.items():
                try:
                    flow = self._flows.get(sock) or self._add(sock, spares, now)
                except OSError:
                    continue  # the peer is gone, as the rank will find when it sends
                facts = {"collective": collective, "phase": phase, "size_bytes": int(size)}
                if not facts.items() <= flow.intent.items():
                    flow.intent, flow.reported = flow.intent | facts, None
                flow.watch.wake(now)
                news |= flow.reported != flow.watch.activity
            if news:
                self._sample_at = 0.0
                os.eventfd_write(self._bell, 1)

    def shares(self, sock: socket.socket) -> dict[socket.socket, float]:
        """Return how to divide a flow among its sockets from now on; they are paced to match."""
        with self._lock:
            if not (flow := self._flows.get(sock)):
                return {sock: 1.0}
            now = time.monotonic()
            planned = flow.assigned_shares if now < self._lease_end else None
            if (shares := planned or {flow.intent["src_port"]: 1.0}) != flow.shares:
                flow.shares = shares
                self._pace(now)
            return {flow.socks[port]: share for port, share in shares.items()}

    def close(self) -> None:
        """Withdraw every flow, and leave its socket unpaced."""
        if self._running:
            self._running = False
            os.eventfd_write(self._bell, 1)
            self._thread.join()
            os.close(self._bell)

    def _add(self, sock: socket.socket, spares: Sequence[socket.socket], now: float) -> _Flow:
        (src, src_port), (dst, dst_port) = sock.getsockname(), sock.getpeername()
        socks = {each.getsockname()[1]: each for each in (sock, *spares)}
        intent = self._common | {
            "id": f"{src_port}-{dst}:{dst_port}",
            "src": src,
            "dst": dst,
            "src_port": src_port,
            "dst_port": dst_port,
            "stripe_ports": list(socks)[1:],
            "mss": sock.getsockopt(socket.SOL_TCP, socket.TCP_MAXSEG),
        }
        flow = _Flow(sock, socks, intent, Watch(now), now, shares={src_port: 1.0})
        self._flows[sock] = self._by_id[str(intent["id"])] = flow
        return flow

    def _run(self) -> None:
        try:
            while self._running:
                with self._lock:
                    self._turn(time.monotonic())
                poll = select.poll()
                poll.register(self._bell, select.POLLIN)
                if self._link:
                    poll.register(self._link.sock, select.POLLIN)
                poll.poll(max(0.0, self._sample_at - time.monotonic()) * 1000)
                with suppress(BlockingIOError):
                    os.eventfd_read(self._bell)
        finally:
            with self._lock:
                self._disconnect()
                self._pace(time.monotonic())

    def _turn(self, now: float) -> None:
        closed = self._sample(now) if now >= self._sample_at else []
        try:
            if self._link is None and now >= self._connect_at:
                self._connect_at = now + _RECONNECT_SECONDS
                self._link = AgentLink(self._path)
            if self._link:
                self._link.send(*self._news(closed))
                for message in self._link.receive():
                    self._take(message, now)
        except OSError as error:
            if self._link:
                log.warning("ISN: running unplanned: %s", error)
            self._disconnect()
        self._pace(now)

    def _sample(self, now: float) -> list[str]:
        """Update each flow's activity, and return the ids of those whose socket has closed."""
        closed, tick = [], _IDLE_TICK
        for flow_id, flow in list(self._by_id.items()):
            try:
                if not flow.watch.observe(now, flow.progress(), self.in_operation).idle:
                    tick = _BUSY_TICK
            except OSError:
                closed.append(flow_id)
                del self._by_id[flow_id], self._flows[flow.sock]
        self._sample_at = now + tick
        return closed

    def _news(self, closed: list[str]) -> list[Message]:
        changed = [
            item for item in self._by_id.items() if item[1].reported != item[1].watch.activity
        ]
        messages: list[Message] = [{"withdrawn": closed}] if closed else []
        for start in range(0, len(changed), MAX_ENTRIES):
            part = changed[start : start + MAX_ENTRIES]
            intents = [flow.intent for _, flow in part if flow.reported is None]
            activity = [{"id": key, **flow.watch.activity._asdict()} for key, flow in part]
            messages.append({"intents": intents, "activity": activity})
        for _, flow in changed:
            flow.reported = flow.watch.activity
        return messages

    def _take(self, message: Message, now: float) -> None:
        if "error" in message:
            raise OSError(message["error"])
        if "lease_seconds" in message:
            self._lease_end = now + message["lease_seconds"]
        for assignment in message.get("assignments", ()):
            if flow := self._by_id.get(assignment["id"]):
                stripes = assignment["stripes"]
                flow.assigned_bps = sum(stripe["payload_bps"] or 0 for stripe in stripes) or None
                if assignment["state"] != "planned":
                    flow.assigned_shares = {s["src_port"]: s["share"] for s in stripes}
                if flow.began is not None and assignment["state"] == "confirmed":
                    self.confirm_seconds.append(now - flow.began)
                    flow.began = None
        if rejections := message.get("rejections"):
            count, cause = len(rejections), rejections[0]["reason"]
            log.warning("ISN: %d flows run unplanned: %s", count, cause)

    def _pace(self, now: float) -> None:
        for flow in self._flows.values():
            leased = now < self._lease_end and not flow.watch.activity.idle
            flow.pace(flow.assigned_bps if leased else None)

    def _disconnect(self) -> None:
        if self._link:
            tcp.hang_up(self._link.sock)
            self._link, self._lease_end = None, 0.0
            for flow in self._flows.values():
                flow.reported = flow.assigned_bps = flow.assigned_shares = None
