"""How ranks find each other: all hand rank 0 a card, and it shows everyone all cards.

Rank 0 greets each caller with a nonce. A rank's answer proves that it knows the job's secret, and
the token that opens data connections follows from both. Messages are lines of JSON.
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
    told = []
    with selectors.DefaultSelector() as selector, ExitStack() as strays:
        selector.register(server, selectors.EVENT_READ)
        while len(cards) < own.size and not error:
            if (left := deadline - time.monotonic()) <= 0:
                error = f"{ranks_text(set(range(own.size)) - cards.keys())} did not arrive in time"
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
                    else:
                        told.append(sock)
                        error = error or _disagreement(hello, own.size, cards)
                        cards[hello["rank"]], lines[hello["rank"]] = hello["card"], sock
        server.close()  # a rank that is answered may at once dial here for another group
        ordered = [] if error else [cards[rank] for rank in range(own.size)]
        for sock in told:
            _say(sock, {"error": error} if error else {"cards": ordered})
        if error:
            raise CommunicationError(error)
        kept = {rank: socket.socket(fileno=sock.detach()) for rank, sock in lines.items()}
    return Meeting(ordered, _token(own.secret, nonce), kept)


def attend(sock: socket.socket, own: Caller) -> Meeting:
    """As another rank, return once all have arrived."""
    nonce = _hear(sock, "nonce")
    proof = _digest(own.secret, f"{nonce}/{own.rank}").hex()
    _say(sock, {"proof": proof} | {k: v for k, v in own._asdict().items() if k != "secret"})
    cards = _hear(sock, "cards")
    return Meeting(cards, _token(own.secret, nonce), {0: socket.socket(fileno=sock.detach())})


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


def _token(secret: str, nonce: str) -> bytes:
    return _digest(secret, f"{nonce}/token")[:TOKEN_BYTES]


def _say(sock: socket.socket, message: dict[str, Any]) -> None:
    with suppress(OSError):
        sock.sendall(json.dumps({"synccl": VERSION, **message}).encode() + b"\n")


def _hear(sock: socket.socket, key: str) -> Any:
    """Read one line and nothing after it, since the connection is handed on."""
    line = bytearray()
    while not line.endswith(b"\n") and len(line) < _MAX_ANSWER_BYTES:
        if not (waiting := sock.recv(1 << 16, socket.MSG_PEEK)):
            raise CommunicationError("rank 0 left")
        line += sock.recv(waiting.find(b"\n") + 1 or len(waiting))
    with suppress(ValueError, RecursionError):
        match json.loads(line):
            case {"synccl": int(), "error": str(error)}:
                raise CommunicationError(error)
            case {"synccl": int()} as message if key in message:
                return message[key]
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
    proof = _digest(own.secret, f"{nonce}/{hello['rank']}").hex()
    if not hmac.compare_digest(ascii(hello.get("proof")), ascii(proof)):
        return "rank 0 has another SYNCCL_SECRET"
    if hello.get("job") != own.job:
        return f"job {own.job!r} meets there; give all ranks of a job the same ISN_JOB"
    return ""


def _disagreement(hello: dict[str, Any], size: int, cards: dict[int, Card]) -> str:
    rank = hello["rank"]
    if hello["synccl"] != VERSION:
        return f"rank {rank} speaks SynCCL version {hello['synccl']}, and rank 0 {VERSION}"
    if hello["size"] != size or not 0 <= rank < size:
        return f"rank {rank} expects {hello['size']} ranks, and rank 0 expects {size}"
    return f"two processes claim to be rank {rank}" if rank in cards else ""
