"""What a rank's environment says to SynCCL."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from isn_agent.settings import choice, enforcement, may_steer

ALGORITHMS = ["auto", "doubling", "ring", "islands"]
MAX_RANKS, MAX_CONNECTIONS, MAX_NICS, MAX_CHUNK_KB = 16_384, 64, 32, 1 << 20


def required(variable: str, argument: str) -> str:
    if not (value := os.environ.get(variable, "").strip()):
        raise ValueError(f"pass `{argument}` to Communicator, or set {variable}")
    return value


def whole_number(name: str, value: object, least: int, most: int) -> int:
    if not (text := str(value).strip()).isdecimal() or not least <= int(text) <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return int(text)


def _number(variable: str, least: int, most: int) -> int:
    return whole_number(variable, os.environ.get(variable, "").strip() or least, least, most)


def check_timeout(seconds: float) -> float:
    if not 0 < seconds <= 2e6:  # epoll counts milliseconds in 31 bits
        raise ValueError(f"timeout must be from above 0 to 2e6 seconds, not {seconds}")
    return seconds


def parse_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(f"{text!r} is not an address like 10.0.1.1:29500")
    return host, int(port)


@dataclass
class Settings:
    """One rank's. For `algorithm`, `chunk_kb` and `ring`, rank 0's hold for all."""

    #: Empty if nobody named it; it then takes the name of its rendezvous.
    job: str
    timeout: float
    weight: float = 1.0
    ports: Iterable[int] = ()
    #: In a sub-group: this rank's number in the whole job.
    job_rank: int | None = None
    #: Local NICs, separated by commas.
    address: str = field(default_factory=lambda: os.environ.get("SYNCCL_ADDRESS", ""))
    island: str = field(default_factory=lambda: os.environ.get("SYNCCL_ISLAND", ""))
    secret: str = field(default_factory=lambda: os.environ.get("SYNCCL_SECRET", ""), repr=False)
    connections: int = field(
        default_factory=lambda: _number("SYNCCL_CONNECTIONS", 1, MAX_CONNECTIONS)
    )
    algorithm: str = field(default_factory=lambda: choice("SYNCCL_ALGORITHM", ALGORITHMS))
    chunk_kb: int = field(default_factory=lambda: _number("SYNCCL_CHUNK_KB", 0, MAX_CHUNK_KB))
    ring: str = field(default_factory=lambda: choice("SYNCCL_RING", ["fabric", "rank"]))

    def __post_init__(self) -> None:
        whole_number("connections", self.connections, 1, MAX_CONNECTIONS)
        if not 0 < self.weight < math.inf:
            raise ValueError(f"weight must be a positive number, not {self.weight}")
        enforcement(), may_steer()  # a mistake in their variables shows before the rendezvous
        check_timeout(self.timeout)
        if len(self.addresses) > MAX_NICS:
            raise ValueError(f"give at most {MAX_NICS} addresses, not {len(self.addresses)}")

    @property
    def addresses(self) -> list[str]:
        return self.address.replace(",", " ").split()
