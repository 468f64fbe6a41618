"""What a user chooses between: fabrics, workloads, rank orders and modes."""

from enum import Enum
from typing import NamedTuple

from isn_controller.errors import InputError

#: Room for RoCE's 4096-byte payload, as on training fabrics. The emulator's cost is per packet, and
#: at 1500 bytes two cores fall just short of filling leaf-spine-8.
DEFAULT_MTU = 4200
DEFAULT_BUFFER_KB = 128
#: RoCE expects a lossless fabric, and the lab has no PFC. So a queue holds all that is in flight.
ROCE_BUFFER_KB = 8000


class Switching(str, Enum):
    OVS = "ovs"
    ROUTED = "routed"
    BGP = "bgp"


class Hashing(str, Enum):
    #: Linux's or Open vSwitch's, neither of which is linear.
    OWN = "own"
    CRC = "crc"


class Nics(str, Enum):
    PLAIN = "plain"
    ROCE = "roce"


class Paths(str, Enum):
    STEER = "steer"
    PIN = "pin"


class Workload(str, Enum):
    ALLREDUCE = "allreduce"
    ALLTOALL = "alltoall"
    INCAST = "incast"
    PIPELINE = "pipeline"
    TWO_JOBS = "two-jobs"
    PHASES = "phases"
    NCCL_RING = "nccl-ring"
    NCCL_ALLTOALL = "nccl-alltoall"
    NCCL_MIXED = "nccl-mixed"
    NCCL_TWO_JOBS = "nccl-two-jobs"

    @property
    def is_nccl(self) -> bool:
        return self.value.startswith("nccl-")


class Ring(str, Enum):
    CROSSING = "crossing"
    LEAF = "leaf"
    #: Ranks as in CROSSING, which SynCCL puts in order by what the controller tells it.
    FABRIC = "fabric"


class Interconnect(str, Enum):
    """What an island's own library sends over."""

    PRIVATE = "private"
    FABRIC = "fabric"


class Mode(NamedTuple):
    description: str
    #: Values of ISN_ENFORCE. With several, each is run and the best counts.
    enforce: tuple[str, ...]
    connections: int = 1

    @property
    def steers(self) -> bool:
        return bool({"paths", "both"} & set(self.enforce))

    def environment(self, enforce: str) -> dict[str, str]:
        return {
            "ISN_ENFORCE": enforce,
            "SYNCCL_CONNECTIONS": str(self.connections),
            "NCCL_IB_QPS_PER_CONNECTION": str(self.connections),
            "NCCL_IB_SPLIT_DATA_ON_QPS": "1" if self.connections > 1 else "0",
        }


MODES = {
    "ecmp": Mode("plain hashing", ("none",)),
    "ecmp4": Mode("hashing, 4 connections a pair", ("none",), 4),
    "ecmp16": Mode("hashing, 16 connections a pair", ("none",), 16),
    "lb": Mode("planned paths", ("paths",)),
    "cc": Mode("planned rates", ("rates",)),
    "isn": Mode("planned paths and rates", ("both",)),
    "ideal": Mode("one non-blocking switch", ("none", "both")),
}
#: ISN does not pace RoCE, so `isn` is what `lb` is, and there is no `cc`.
ROCE_MODES = {
    "ecmp": MODES["ecmp"],
    "ecmp4": Mode("hashing, 4 queue pairs a connection", ("none",), 4),
    "ecmp16": Mode("hashing, 16 queue pairs a connection", ("none",), 16),
    "lb": MODES["lb"],
    "isn": MODES["lb"],
    "ideal": MODES["ideal"]._replace(enforce=("none",)),
}


def modes_for(nics: Nics) -> dict[str, Mode]:
    return ROCE_MODES if nics is Nics.ROCE else MODES


def parse_modes(text: str, nics: Nics = Nics.PLAIN) -> list[str]:
    modes = modes_for(nics)
    names = list(dict.fromkeys(name.strip().lower() for name in text.split(",") if name.strip()))
    if unknown := [name for name in names or [text] if name not in modes]:
        cause = f"unknown mode {unknown[0]!r}"
        if unknown[0] in MODES:
            cause = f"mode {unknown[0]} paces flows, which ISN cannot do for RoCE"
        raise InputError(f"{cause}; choose from {', '.join(modes)}")
    return names
