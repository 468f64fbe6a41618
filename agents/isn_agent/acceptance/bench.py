"""One round on one host: its listeners and senders, each in a thread."""

import socket
import struct
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from queue import Empty, SimpleQueue

from isn.v1 import acceptance_pb2 as pb
from isn_agent.acceptance import datagrams, streams
from isn_agent.acceptance.limits import MAX_TRANSFERS, check_round
from isn_agent.linux.egress import Ends, Routes, Selectors
from isn_agent.tcp import sockets

#: Enough for one lost SYN.
_PATIENCE_SECONDS, _TICK_SECONDS = 2.0, 0.05
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Bench:
    def __init__(self, round_: pb.Round, devices: Mapping[str, str]) -> None:
        """Start to listen, or raise OSError. `devices` names this host's NICs, by address."""
        check_round(round_)
        self._round, self._devices = round_, devices
        self._udp = round_.traffic == pb.TRAFFIC_DATAGRAMS
        self._found = {each.token: pb.Measurement(token=each.token) for each in round_.transfers}
        self._expected = {each.token: each for each in round_.transfers if each.dst in devices}
        #: By address: the connection from the rank before it in a ring.
        self._upstream = {ip: SimpleQueue[socket.socket]() for ip in devices}
        self._stop, self._sockets = threading.Event(), ExitStack()
        self._receivers: list[threading.Thread] = []
        for ip in {each.dst for each in self._expected.values()}:
            try:
                self._listen(ip)
            except OSError as error:
                self.close()
                raise OSError(f"cannot listen on {ip}:{round_.port}: {error.strerror}") from None

    def send(self) -> None:
        own = [each for each in self._round.transfers if each.src in self._devices]
        for thread in [_started(self._send, transfer) for transfer in own]:
            thread.join()

    def collect(self) -> list[pb.Measurement]:
        self._stop.set()
        for thread in self._receivers:
            thread.join()
        self.close()
        return list(self._found.values())

    def close(self) -> None:
        """End all traffic at once."""
        self._stop.set()
        self._sockets.close()

    def _own(self, sock: socket.socket) -> socket.socket:
        self._sockets.callback(sock.close)
        if not self._udp:  # so that the next round can have the same ports, and no data lingers
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            sock.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
        sock.settimeout(_PATIENCE_SECONDS)
        return sock

    def _bound(self, ip: str, port: int) -> socket.socket:
        sock = self._own(socket.socket(type=socket.SOCK_DGRAM if self._udp else socket.SOCK_STREAM))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, not self._udp)
        with suppress(PermissionError):  # before Linux 5.7; senders then check their route
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, self._devices[ip].encode())
        sock.bind((ip, port))
        return sock

    def _listen(self, ip: str) -> None:
        sock = self._bound(ip, self._round.port)
        sock.settimeout(_TICK_SECONDS)
        if self._udp:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 22)
            self._receivers.append(_started(datagrams.receive, sock, self._found, self._stop))
        else:
            sock.listen(MAX_TRANSFERS)
            self._receivers.append(_started(self._accept, sock))

    def _accept(self, listener: socket.socket) -> None:
        while not self._stop.is_set() and self._expected:
            with suppress(TimeoutError):
                sock, (peer, _) = listener.accept()
                if any(each.src == peer for each in list(self._expected.values())):
                    self._receivers.append(_started(self._receive, self._own(sock)))
                else:
                    sock.close()

    def _receive(self, sock: socket.socket) -> None:
        if not (transfer := self._expected.pop(streams.read_exactly(sock, 16), None)):
            return
        with self._measuring(transfer) as found:
            sock.sendall(transfer.token)
            if self._round.traffic == pb.TRAFFIC_RING:
                self._upstream[transfer.dst].put(sock)
            elif self._round.traffic == pb.TRAFFIC_ECHO:
                streams.echo(sock)
            else:
                with sock:
                    streams.drink(sock, self._round.seconds, found)

    def _send(self, transfer: pb.Transfer) -> None:
        round_ = self._round
        with self._measuring(transfer) as found:
            sock = self._bound(transfer.src, transfer.src_port)
            ends = Ends(transfer.src, transfer.dst, transfer.src_port, round_.port)
            if cause := Routes().detour(ends, Selectors.of(sock)):
                raise OSError(cause)  # or another NIC's cable would be tested in its place
            if self._udp:
                datagrams.send(sock, round_, transfer, self._stop)
                return
            sock.connect((transfer.dst, round_.port))
            sock.sendall(transfer.token)
            if streams.read_exactly(sock, 16) != transfer.token:
                raise OSError("something other than an agent answered")
            sockets.pace(sock, transfer.payload_bps or None)
            found.mss = sock.getsockopt(socket.SOL_TCP, socket.TCP_MAXSEG)
            if round_.traffic == pb.TRAFFIC_RING:
                self._reduce(sock, transfer, found)
                return
            with sock:
                if round_.traffic == pb.TRAFFIC_ECHO:
                    streams.ping(sock, round_, found)
                else:
                    sock.settimeout(round_.seconds + _PATIENCE_SECONDS)
                    streams.pour(sock, round_.seconds)

    def _reduce(self, out: socket.socket, transfer: pb.Transfer, found: pb.Measurement) -> None:
        from isn_agent.acceptance import ring  # brings NumPy, which the agent otherwise lacks

        try:
            into = self._upstream[transfer.src].get(timeout=2 * _PATIENCE_SECONDS)
        except Empty:
            raise OSError("the rank before it did not connect") from None
        ring.all_reduce(out, into, transfer, 3 * self._round.seconds, found)

    @contextmanager
    def _measuring(self, transfer: pb.Transfer) -> Iterator[pb.Measurement]:
        found = self._found[transfer.token]
        try:
            yield found
        except OSError as error:
            found.error = (error.strerror or str(error)).lower()


def _started(work: Callable[..., None], *arguments: object) -> threading.Thread:
    def run() -> None:
        with suppress(OSError):  # the round is over, and its sockets are closed
            work(*arguments)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread
