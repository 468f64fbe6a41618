"""How ranks find each other: all tell rank 0 where they listen, and it tells everyone."""

import json
import secrets
import selectors
import socket
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from synccl.errors import CommunicationError
from synccl.sockets import Address, Sockets

VERSION = 2
TOKEN_BYTES = 16
_MAX_HELLO_BYTES = 1024


class Group(NamedTuple):
    sockets: Sockets
    listener: socket.socket
    peers: list[Address]
    #: Opens every data connection, so that strays are not taken for ranks.
    token: bytes


def meet(
    rank: int, size: int, root: Address, host: str | None, ports: Iterable[int], timeout: float
) -> Group:
    """Return once all ranks have arrived. `host` defaults to the address that reaches rank 0."""
    deadline = time.monotonic() + timeout
    listener = None
    try:
        with _dial(root, deadline) if rank else socket.create_server(root, backlog=size) as sock:
            sockets = Sockets(host or sock.getsockname()[0], ports)
            listener = sockets.bind()
            # Lets this user's agent probe, from this port, which way a flow's ACKs would go.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            listener.listen(socket.SOMAXCONN)
            if rank:
                hello = {"rank": rank, "size": size, "listens": listener.getsockname()}
                sock.sendall(_line(hello))
                answer = json.loads(sock.makefile("rb").readline() or b'{"error": "rank 0 left"}')
            else:
                answer = _gather(sock, size, listener.getsockname(), deadline)
        if "error" in answer:
            raise CommunicationError(answer["error"])
        peers = [(address, port) for address, port in answer["peers"]]
        return Group(sockets, listener, peers, bytes.fromhex(answer["token"]))
    except (OSError, ValueError, CommunicationError) as error:
        if listener:
            listener.close()
        raise CommunicationError(
            f"rank {rank} could not meet the others at {root[0]}:{root[1]}: {error}"
        ) from None


def _line(message: dict[str, Any]) -> bytes:
    return json.dumps({"synccl": VERSION, **message}).encode() + b"\n"


def _dial(root: Address, deadline: float) -> socket.socket:
    while True:
        sock = socket.socket()
        sock.settimeout(max(deadline - time.monotonic(), 0) + 1)  # outlasts rank 0's own wait
        try:
            sock.connect(root)
        except OSError as error:
            sock.close()
            if isinstance(error, socket.gaierror) or time.monotonic() > deadline:
                raise OSError(f"rank 0 does not answer ({error})") from None
            time.sleep(0.02)
        else:
            return sock


def _gather(server: socket.socket, size: int, own: Address, deadline: float) -> dict[str, Any]:
    peers, joined, error = {0: own}, [], None
    with selectors.DefaultSelector() as selector, ExitStack() as stack:
        selector.register(server, selectors.EVENT_READ)
        while len(peers) < size and not error:
            if (left := deadline - time.monotonic()) <= 0:
                error = f"ranks {sorted(set(range(size)) - peers.keys())} did not arrive in time"
            for key, _ in selector.select(max(left, 0)):
                if key.fileobj is server:
                    sock = stack.enter_context(server.accept()[0])
                    selector.register(sock, selectors.EVENT_READ, (sock, bytearray()))
                elif (hello := _read_hello(*key.data)) is not None:
                    selector.unregister(key.fileobj)
                    if hello:
                        joined.append(key.data[0])
                        error = error or _disagreement(hello, size, peers)
                        peers[hello["rank"]] = hello["listens"]
        server.close()  # a rank that is answered may at once dial here for another group
        answer: dict[str, Any] = {"error": error}
        if not error:
            answer = {"peers": [peers[rank] for rank in range(size)]}
            answer["token"] = secrets.token_hex(TOKEN_BYTES)
        for sock in joined:
            with suppress(OSError):
                sock.sendall(_line(answer))
    return answer


def _read_hello(sock: socket.socket, buffer: bytearray) -> dict[str, Any] | None:
    """Return a rank's hello, an empty one for a stray, or None if more is to come."""
    try:
        buffer += (data := sock.recv(_MAX_HELLO_BYTES))
        if data and not buffer.endswith(b"\n") and len(buffer) < _MAX_HELLO_BYTES:
            return None
        match json.loads(buffer):
            case {
                "synccl": int(),
                "rank": int(),
                "size": int(),
                "listens": [str(), int()],
            } as hello:
                return dict(hello)
    except (OSError, ValueError, RecursionError):
        pass
    return {}


def _disagreement(hello: dict[str, Any], size: int, peers: dict[int, Address]) -> str | None:
    rank = hello["rank"]
    if hello["synccl"] != VERSION:
        return f"rank {rank} speaks SynCCL version {hello['synccl']}, and rank 0 {VERSION}"
    if hello["size"] != size or not 0 <= rank < size:
        return f"rank {rank} expects {hello['size']} ranks, and rank 0 expects {size}"
    return f"two processes claim to be rank {rank}" if rank in peers else None
