"""How ranks find each other: all hand rank 0 a card, and it shows everyone all cards.

Rank 0 greets each caller with a nonce. A rank's answer proves that it knows the job's secret, and
has a nonce of its own, for rank 0 to prove the same. The secret itself is never sent. The token
that opens data connections follows from it and rank 0's nonce. Messages are lines of JSON.
"""

import hmac
import json
import secrets
import selectors
import socket
import time
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from synccl.errors import CommunicationError, ranks_text
from synccl.net.sockets import Address
from synccl.net.wire import TOKEN_BYTES, VERSION

Card = dict[str, Any]
_MAX_HELLO_BYTES, _MAX_ANSWER_BYTES = 16 << 10, 256 << 20
_OTHER_SECRET = (
    "rank 0 has another secret; where hosts do not share a home, set SYNCCL_SECRET to the same "
    "random text on all ranks, or copy ~/.local/state/isn/synccl-secret to every host"
)


class Caller(NamedTuple):
    rank: int
    size: int
    job: str
    secret: str
    card: Card


class Meeting(NamedTuple):
    cards: list[Card]
    token: bytes
    #: By rank, still open: rank 0's to all others, and each other's to rank 0.
    lines: dict[int, socket.socket]


def host(server: socket.socket, own: Caller, deadline: float) -> Meeting:
    """As rank 0, return once all ranks have arrived."""
    nonce, cards, error = secrets.token_hex(16), {0: own.card}, ""
    lines: dict[int, socket.socket] = {}
    #: Each accepted caller's connection, with its nonce.
    told: dict[socket.socket, object] = {}
    refused = ""
    with selectors.DefaultSelector() as selector, ExitStack() as strays:
        selector.register(server, selectors.EVENT_READ)
        while len(cards) < own.size and not error:
            if (left := deadline - time.monotonic()) <= 0:
                error = f"{ranks_text(set(range(own.size)) - cards.keys())} did not arrive in time"
                error += refused
            for key, _ in selector.select(max(left, 0)):
                if key.fileobj is server:
                    sock = strays.enter_context(server.accept()[0])
                    sock.settimeout(max(left, 1))
                    _say(sock, {"nonce": nonce})
                    selector.register(sock, selectors.EVENT_READ, (sock, bytearray()))
                elif (hello := _read_hello(*key.data)) is not None:
                    selector.unregister(sock := key.data[0])
                    if refusal := _refusal(hello, own, nonce):
                        _say(sock, {"error": refusal})
                        sock.close()
                        if hello:
                            refused = f"; a caller was refused: {refusal}"
                    else:
                        told[sock] = hello.get("nonce")
                        error = error or _disagreement(hello, own.size, cards)
                        cards[hello["rank"]], lines[hello["rank"]] = hello["card"], sock
        server.close()  # a rank that is answered may at once dial here for another group
        ordered = [] if error else [cards[rank] for rank in range(own.size)]
        for sock, theirs in told.items():
            welcome = {"proof": _proof(own.secret, theirs, "host"), "cards": ordered}
            _say(sock, {"error": error} if error else welcome)
        if error:
            raise CommunicationError(error)
        kept = {rank: socket.socket(fileno=sock.detach()) for rank, sock in lines.items()}
    return Meeting(ordered, _token(own.secret, nonce), kept)


def join(sock: socket.socket, own: Caller) -> Meeting:
    """As another rank, return once all have arrived."""
    nonce = _hear(sock, "nonce")["nonce"]
    own_nonce = secrets.token_hex(16)
    hello = {"rank": own.rank, "size": own.size, "job": own.job, "card": own.card}
    _say(sock, hello | {"proof": _proof(own.secret, nonce, own.rank), "nonce": own_nonce})
    welcome = _hear(sock, "cards")
    if not _proves(welcome, _proof(own.secret, own_nonce, "host")):
        raise CommunicationError("what listens there does not know this job's secret")
    line = socket.socket(fileno=sock.detach())
    return Meeting(welcome["cards"], _token(own.secret, nonce), {0: line})


def await_listeners(rank: int, lines: dict[int, socket.socket], timeout: float) -> None:
    """Return once all ranks have called this. Some listeners depend on the peers' cards."""
    for peer, line in lines.items():
        line.settimeout(timeout)
        if rank:
            _say(line, {"listening": True})
        try:
            _hear(line, "listening", peer)
        except OSError as error:
            raise CommunicationError(f"rank {peer} did not get ready ({error})") from None
    if rank == 0:
        for line in lines.values():
            _say(line, {"listening": True})


def dial(root: Address, timeout: float) -> socket.socket:
    deadline = time.monotonic() + timeout
    while True:
        sock = socket.socket()
        sock.settimeout(max(deadline - time.monotonic(), 0) + 1)
        try:
            sock.connect(root)
        except OSError as error:
            sock.close()
            if isinstance(error, socket.gaierror) or time.monotonic() > deadline:
                raise OSError(f"rank 0 does not answer ({error})") from None
            time.sleep(0.02)
        else:
            sock.settimeout(
                timeout + 1
            )  # outlasts rank 0's own wait, so that it can say who is late
            return sock


def _digest(secret: str, text: str) -> bytes:
    return hmac.digest(secret.encode(), text.encode(), "sha256")


def _proof(secret: str, nonce: object, role: int | str) -> str:
    return _digest(secret, f"{nonce!a}/{role}").hex()


def _proves(message: dict[str, Any], proof: str) -> bool:
    return hmac.compare_digest(ascii(message.get("proof")), ascii(proof))


def _token(secret: str, nonce: str) -> bytes:
    return _digest(secret, f"{nonce}/token")[:TOKEN_BYTES]


def _say(sock: socket.socket, message: dict[str, Any]) -> None:
    with suppress(OSError):
        sock.sendall(json.dumps({"synccl": VERSION, **message}).encode() + b"\n")


def _hear(sock: socket.socket, key: str, sender: int = 0) -> dict[str, Any]:
    """Read one line and nothing after it, since the connection is handed on."""
    line = bytearray()
    while not line.endswith(b"\n") and len(line) < _MAX_ANSWER_BYTES:
        if not (waiting := sock.recv(1 << 16, socket.MSG_PEEK)):
            raise CommunicationError(f"rank {sender} left")
        line += sock.recv(waiting.find(b"\n") + 1 or len(waiting))
    with suppress(ValueError, RecursionError):
        match json.loads(line):
            case {"synccl": int(), "error": str(error)}:
                raise CommunicationError(error)
            case {"synccl": int()} as message if key in message:
                return dict(message)
    raise CommunicationError("what listens there is not SynCCL")


def _read_hello(sock: socket.socket, buffer: bytearray) -> dict[str, Any] | None:
    """Return a rank's hello, an empty one for a stray, or None if more is to come."""
    with suppress(OSError, ValueError, RecursionError):
        buffer += (data := sock.recv(_MAX_HELLO_BYTES))
        if data and not buffer.endswith(b"\n") and len(buffer) < _MAX_HELLO_BYTES:
            return None
        match json.loads(buffer):
            case {"synccl": int(), "rank": int(), "size": int(), "card": dict()} as hello:
                return dict(hello)
    return {}


def _refusal(hello: dict[str, Any], own: Caller, nonce: str) -> str:
    """Return why a caller is none of this job's ranks, who are then still waited for."""
    if not hello:
        return "this is a SynCCL rendezvous"
    if hello["synccl"] != VERSION:
        return f"rank 0 speaks SynCCL version {VERSION}; install the same release on all hosts"
    if not _proves(hello, _proof(own.secret, nonce, hello["rank"])):
        return _OTHER_SECRET
    if hello.get("job") != own.job:
        return f"job {own.job!r} meets there; give all ranks of a job the same ISN_JOB"
    return ""


def _disagreement(hello: dict[str, Any], size: int, cards: dict[int, Card]) -> str:
    rank = hello["rank"]
    if hello["size"] != size or not 0 <= rank < size:
        return f"rank {rank} expects {hello['size']} ranks, and rank 0 expects {size}"
    return f"two processes claim to be rank {rank}" if rank in cards else ""
