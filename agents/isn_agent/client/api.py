"""The public client, for communication libraries."""

import socket
import sys
from itertools import count
from pathlib import Path

from isn_agent.client.session import Session
from isn_agent.flows.flow import Flow
from isn_agent.settings import launcher_job


class Route:
    """The source port for one connection. Its values are 0 or empty until the plan is confirmed.

    They change if the fabric does; a library that can reconnect should look at them now and then.
    """

    def __init__(self, flow: Flow, session: Session) -> None:
        self._flow, self._session = flow, session

    @property
    def src_port(self) -> int:
        return int(self._flow.stripe.get("src_port", 0))

    @property
    def flow_label(self) -> int:
        """The label from which RoCEv2 derives `src_port`."""
        return int(self._flow.stripe.get("flow_label", 0))

    @property
    def path(self) -> list[str]:
        return list(self._flow.stripe.get("path", ()))

    @property
    def reason(self) -> str:
        """Why the connection could not be steered, if it could not."""
        return (
            self._flow.reason if self._flow.decided.is_set() else "the controller has not answered"
        )

    def wait(self, timeout: float = 2.0) -> bool:
        """Wait for the controller's decision, and tell whether there is a port to use."""
        self._flow.decided.wait(timeout)
        return bool(self.src_port)

    def port_taken(self) -> None:
        """Say that `src_port` cannot be used. `wait` then waits for another."""
        self._session.change(lambda: self._flow.refuse(self.src_port))

    def close(self) -> None:
        """Give up the path."""
        self._session.change(self._flow.end)


class Client:
    """One process's flows. With no agent or no controller every call still works, to no effect."""

    def __init__(self, job: str | None = None, weight: float = 1.0) -> None:
        name = job or launcher_job() or Path(sys.argv[0]).name or "default"
        self._session = Session(name, weight)
        self._numbers = count()

    def announce(self, sock: socket.socket, *, collective: str = "", size_bytes: int = 0) -> None:
        """Have a connected TCP socket pinned and paced, until it or this client is closed."""
        if sock.type != socket.SOCK_STREAM or sock.family not in (socket.AF_INET, socket.AF_INET6):
            raise ValueError("announce takes a TCP socket; for UDP and RDMA, use steer")
        sock.getpeername()  # raises unless it is connected
        self._session.announce(sock, {"collective": collective, "size_bytes": int(size_bytes)})

    def steer(self, src: str, dst: str, dst_port: int, protocol: str = "udp") -> Route:
        """Ask for the source port of a connection that is yet to be made. This does not block."""
        if protocol not in ("tcp", "udp"):
            raise ValueError(f"protocol must be 'tcp' or 'udp', not {protocol!r}")
        if not 0 < dst_port < 65536:
            raise ValueError(f"dst_port must be from 1 to 65535, not {dst_port}")
        intent = {"id": f"route-{next(self._numbers)}", "src": str(src), "dst": str(dst)}
        fields = {"protocol": protocol, "dst_port": int(dst_port), "immovable": True}
        return Route(self._session.hold(intent | fields), self._session)

    def close(self) -> None:
        """Withdraw every flow, and lift every rate."""
        self._session.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
