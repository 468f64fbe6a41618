"""A rank's flows: what the agent should know of each, and what it has assigned."""

import errno
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress

from isn_agent.flows.activity import Activity, Watch
from isn_agent.flows.progress import Progress, combined
from isn_agent.flows.usage import Meter
from isn_agent.linux.egress import Ends, Selectors
from isn_agent.protocol import Message
from isn_agent.tcp import sockets

#: TCP takes seconds to recover from a cap near zero.
_MIN_STRIPE_BPS = 250e3
_DIAL_SECONDS = 3.0
_MAX_TAKEN_PORTS = 32


class Flow:
    """An intent with no socket behind it. It counts as busy until it ends."""

    def __init__(self, intent: Message) -> None:
        self.intent = intent
        #: What the agent knows: None until it has the intent as it stands.
        self.reported: Activity | None = None
        self.stripe: Message = {}
        self.reason = ""
        self.decided = threading.Event()
        self.ended = False

    @property
    def activity(self) -> Activity:
        return Activity()

    def describe(self, facts: Message) -> None:
        if not facts.items() <= self.intent.items():
            self.intent, self.reported = self.intent | facts, None

    def take(self, assignment: Message) -> None:
        stripe, taken = assignment["stripes"][0], self.intent.get("taken_ports", ())
        if assignment["state"] != "planned" and stripe["src_port"] not in taken:
            self.stripe = stripe if assignment["state"] == "confirmed" else {}
            self.reason = assignment["reason"]
            self.decided.set()

    def give_up(self, reason: str) -> None:
        """No assignment is coming for now."""
        self.reported, self.reason = None, reason
        self.decided.set()

    def refuse(self, port: int) -> None:
        """Have the controller choose another port. If too many fail, ports are not the trouble."""
        taken = [*self.intent.get("taken_ports", ()), port]
        self.describe(
            {"taken_ports": taken} if len(taken) <= _MAX_TAKEN_PORTS else {"can_reconnect": False}
        )
        self.stripe = {}
        if not self.ended:
            self.decided.clear()

    def end(self) -> None:
        self.ended, self.stripe = True, {}
        self.decided.set()


class SocketFlow(Flow):
    """A TCP connection, with those that stand in for it when it is striped or steered."""

    def __init__(
        self, sock: socket.socket, spares: Sequence[socket.socket], common: Message, now: float
    ) -> None:
        (src, src_port), (dst, dst_port) = sock.getsockname()[:2], sock.getpeername()[:2]
        #: By port: the rank's own sockets, and the steered ones that are connected.
        self._socks = {each.getsockname()[1]: each for each in (sock, *spares)}
        self._own_ports, self._used_ports = set(self._socks), {src_port}
        super().__init__(
            common
            | {
                "id": f"{src_port}-{dst}:{dst_port}",
                "src": src.removeprefix("::ffff:"),
                "dst": dst.removeprefix("::ffff:"),
                "src_port": src_port,
                "dst_port": dst_port,
                "stripe_ports": list(self._socks)[1:],
                "mss": sock.getsockopt(socket.SOL_TCP, socket.TCP_MAXSEG),
            }
        )
        self.ends = Ends(self.intent["src"], self.intent["dst"], src_port, dst_port)
        self.selectors = Selectors.of(sock)
        #: Whether its packets leave by its address's NIC; None until that has been checked.
        self.uses_its_nic: bool | None = None
        self.sock, self.watch = sock, Watch(now)
        self.began: float | None = now
        #: By port: connections under way, and when to give up on each.
        self.dialling: dict[int, tuple[socket.socket, float]] = {}
        self._assigned_bps: float | None = None
        #: Shares by port: as last decided, and as the rank is sending now.
        self._assigned = self._shares = {src_port: 1.0}
        self._dialled = False
        self._applied_bps: dict[int, float] = {}
        #: The application's own cap, which is never exceeded, and is put back.
        self._own_bps: float | None = None
        #: The cap that the application's socket was left with.
        self._left_bps: float | None = None
        self._retired = Progress()
        self.meter = Meter(now, self.progress())

    @property
    def activity(self) -> Activity:
        return self.watch.activity

    @property
    def connected(self) -> bool:
        """Whether every port that is assigned has a socket."""
        return self._assigned.keys() <= self._socks.keys()

    @property
    def may_move(self) -> bool:
        return self._assigned != self._shares and self.connected

    def progress(self) -> Progress:
        each = (sockets.progress(self._socks[port]) for port in self._used_ports)
        return combined(*sorted(each), self._retired)

    def sample(self, now: float, waiting: bool) -> Activity:
        activity = self.watch.observe(now, progress := self.progress(), waiting)
        self.meter.observe(now, progress, activity.idle)
        return activity

    def take(self, assignment: Message) -> None:
        super().take(assignment)
        stripes = assignment["stripes"]
        self._assigned_bps = sum(stripe["payload_bps"] or 0 for stripe in stripes) or None
        if assignment["state"] != "planned":
            self._assigned = {stripe["src_port"]: stripe["share"] for stripe in stripes}

    def give_up(self, reason: str) -> None:
        super().give_up(reason)
        self._assigned_bps = None
        # Stripes on pins end with the pins. Steered connections need nothing, and stay.
        steered = self._shares.keys() - self._own_ports
        self._assigned = self._shares if steered else {self.intent["src_port"]: 1.0}

    def dial(self, now: float) -> None:
        """Connect from the ports that are assigned, without blocking; drop those that are not."""
        if self._assigned == self._shares and not self._dialled:
            return
        self._dialled = self._assigned != self._shares
        for port in self._socks.keys() - self._own_ports - {*self._assigned, *self._shares}:
            self._socks.pop(port).close()
        for port in self.dialling.keys() - self._assigned.keys():
            self.dialling.pop(port)[0].close()
        for port in self._assigned.keys() - self._socks.keys():
            try:
                self._dial(port, now)
            except OSError:
                if port in self.dialling:
                    self.dialling.pop(port)[0].close()
                self._assigned = self._shares
                self.refuse(port)
                return

    def move(self) -> dict[socket.socket, float]:
        """Return the shares to send by from now on. A steered socket is the rank's once it is in
        them, and the rank's to close once it is out."""
        if self.may_move:
            for port in self._shares.keys() - self._assigned.keys() - self._own_ports:
                self._retire(port)
            self._shares = self._assigned
            self._used_ports |= self._shares.keys()
        return {self._socks[port]: share for port, share in self._shares.items()}

    def pace(self, leased: bool) -> None:
        total_bps = self._assigned_bps if leased and not self.activity.idle else None
        if not total_bps and not self._applied_bps:
            return
        wanted = {
            port: max(share * total_bps, min(total_bps, _MIN_STRIPE_BPS))
            for port, share in self._shares.items()
            if total_bps
        }
        if wanted != self._applied_bps:
            with suppress(OSError):  # closed; the next sample withdraws it
                if (found := sockets.pacing_bps(self.sock)) != self._left_bps:
                    self._own_bps = found  # the application has set it since
            for port in wanted.keys() | self._applied_bps.keys():
                least = sockets.lowest(wanted.get(port), self._own_bps)
                with suppress(OSError):
                    sockets.pace(self._socks[port], least)
            with suppress(OSError):
                self._left_bps = sockets.pacing_bps(self.sock)
            self._applied_bps = wanted

    def end(self) -> None:
        super().end()
        self._assigned = self._shares
        self.pace(leased=False)
        self.dial(0.0)

    def _dial(self, port: int, now: float) -> None:
        if port not in self.dialling:
            sock = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            self.dialling[port] = sock, now + _DIAL_SECONDS
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
            self.selectors.apply(sock)
            sock.bind((self.intent["src"], port))
        sock, deadline = self.dialling[port]
        status = sock.connect_ex((self.intent["dst"], self.intent["dst_port"]))
        if status in (0, errno.EISCONN):
            self._socks[port] = self.dialling.pop(port)[0]
        elif status not in (errno.EINPROGRESS, errno.EALREADY) or now > deadline:
            raise OSError(status, "cannot connect")

    def _retire(self, port: int) -> None:
        sock = self._socks.pop(port)
        self._used_ports.remove(port)
        self._applied_bps.pop(port, None)
        with suppress(OSError):
            sockets.pace(sock, None)
            last = sockets.progress(sock)._replace(unsent_bytes=0)
            self._retired = combined(self._retired, last)
