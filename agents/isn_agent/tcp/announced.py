"""A TCP connection that a rank has announced, and those that stand in for it."""

import errno
import socket
from collections.abc import Sequence
from contextlib import suppress

from isn_agent.flows.flow import HostFlow
from isn_agent.flows.progress import Progress, combined
from isn_agent.linux.egress import Ends, Selectors
from isn_agent.protocol import Message
from isn_agent.tcp import sockets

#: TCP takes seconds to recover from a cap near zero.
_MIN_STRIPE_BPS = 250e3
_DIAL_SECONDS = 3.0


class AnnouncedFlow(HostFlow):
    """It moves in three steps: `move` names ports, `dial` connects, and the rank calls `switch`."""

    def __init__(
        self, sock: socket.socket, spares: Sequence[socket.socket], common: Message, now: float
    ) -> None:
        src, src_port = sock.getsockname()[:2]
        dst, dst_port = sock.getpeername()[:2]
        self.sock = sock
        self.ends = Ends(
            src.removeprefix("::ffff:"), dst.removeprefix("::ffff:"), src_port, dst_port
        )
        self.selectors = Selectors.of(sock)
        #: Whether its packets leave by its address's NIC; None until that has been checked.
        self.uses_its_nic: bool | None = None
        self.began: float | None = now
        #: By port: connections under way, and when to give up on each.
        self.dialling: dict[int, tuple[socket.socket, float]] = {}
        #: By port: the rank's own sockets, and the steered ones that are connected.
        self._socks = {each.getsockname()[1]: each for each in (sock, *spares)}
        self._own_ports = set(self._socks)
        self._used_ports = {src_port}
        #: Shares by port: as the rank is sending now, and as last decided.
        self._shares = {src_port: 1.0}
        self._assigned = self._shares
        self._dialled = False
        self._applied_bps: dict[int, float] = {}
        self._cap = sockets.Cap()
        self._retired = Progress()
        facts = {
            "id": f"{src_port}-{dst}:{dst_port}",
            "stripe_ports": list(self._socks)[1:],
            "mss": sock.getsockopt(socket.SOL_TCP, socket.TCP_MAXSEG),
        }
        super().__init__(common | self.ends._asdict() | facts, now)

    @property
    def connected(self) -> bool:
        """Whether every port that is assigned has a socket."""
        return self._assigned.keys() <= self._socks.keys()

    @property
    def may_switch(self) -> bool:
        return self._assigned != self._shares and self.connected

    def progress(self) -> Progress:
        each = (sockets.progress(self._socks[port]) for port in self._used_ports)
        return combined(*sorted(each), self._retired)

    def set_rate(self, payload_bps: float | None) -> None:
        wanted = {
            port: max(share * payload_bps, min(payload_bps, _MIN_STRIPE_BPS))
            for port, share in self._shares.items()
            if payload_bps
        }
        if wanted == self._applied_bps:
            return
        with suppress(OSError):  # closed; the next sample withdraws it
            self._cap.set(self.sock, wanted.get(self.ends.src_port))
        for port in {*wanted, *self._applied_bps} - {self.ends.src_port}:
            with suppress(OSError):
                sockets.pace(self._socks[port], self._cap.within_own(wanted.get(port)))
        self._applied_bps = wanted

    def move(self, shares: dict[int, float]) -> None:
        self._assigned = shares

    def give_up(self, reason: str) -> None:
        super().give_up(reason)
        # Stripes on pins end with the pins. Steered connections need nothing, and stay.
        steered = self._shares.keys() - self._own_ports
        self.move(self._shares if steered else {self.ends.src_port: 1.0})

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

    def switch(self) -> dict[socket.socket, float]:
        """Return the shares to send by from now on. A steered socket is the rank's once it is in
        them, and the rank's to close once it is out."""
        if self.may_switch:
            for port in self._shares.keys() - self._assigned.keys() - self._own_ports:
                self._retire(port)
            self._shares = self._assigned
            self._used_ports |= self._shares.keys()
        return {self._socks[port]: share for port, share in self._shares.items()}

    def end(self) -> None:
        super().end()
        self._assigned = self._shares
        self.set_rate(None)
        self.dial(0.0)

    def _dial(self, port: int, now: float) -> None:
        if port not in self.dialling:
            sock = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            self.dialling[port] = sock, now + _DIAL_SECONDS
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
            self.selectors.apply(sock)
            sock.bind((self.ends.src, port))
        sock, deadline = self.dialling[port]
        status = sock.connect_ex((self.ends.dst, self.ends.dst_port))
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
