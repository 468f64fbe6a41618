"""What one process's messages say of its devices, its communicators and its connections.

The forms are those of NCCL 2.4 to 2.30, of RCCL, and of HPC-X's plugin.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from isn_controller.errors import InputError
from isn_tools.plan.nccl_calls import Calls, Comm
from isn_tools.plan.nccl_records import Writer

#: A communicator logs two or three.
MAX_COMM_LINES = 4096
_NUMBER = r"(\d{1,9})"
_RANK = rf"{_NUMBER}(?:\[(\w+)\])?"
_LINK = re.compile(rf"(?:Ring|Channel) {_NUMBER}(?:/{_NUMBER})? ?: {_RANK} -> {_RANK}")
_VIA = re.compile(rf"\[(send|receive)\] via NET/([^/:]+)/{_NUMBER}(\S*)(?: comm (0x[0-9a-f]+))?")
_RING = re.compile(rf"Channel {_NUMBER}(?:/\d+)? ?:((?: +\d{{1,9}}(?!\S))+)")
_COMM = re.compile(
    rf"comm (\w+) rank {_NUMBER} nranks {_NUMBER}(.*?)- (Init START|Init|Abort|Destroy)"
)
_CHILD = re.compile(r"parent (\w+) ((?:\w+Count \d+ )?color -?\d+)")
_ADDRESS = r"(\S+?(?=<\d+>)|[\d.]{7,15}(?!\S))"
_OWN_ADDRESS = re.compile(rf"(Bootstrap ?: Using|; OOB) [^:\s]+:{_ADDRESS}")
_USING = re.compile(r"NET/([^:]+?) ?: Using([^;]*)")
_DEVICE = re.compile(rf"\[{_NUMBER}\](?:=\{{([^{{}}]*)\}}|\S+)")
_PORT = re.compile(rf"\[{_NUMBER}\] ?([\w.\-]+):(?:{_NUMBER}[:\d]*/(\w+)|{_ADDRESS})")
_NAMED = re.compile(
    rf"NET/([^:]+?) ?: (?:Made virtual device \[|GPU Direct RDMA \w+ for HCA ){_NUMBER}"
    r"(?:\] name=| ')([\w.+\-]+)[ ']"
)
_QUEUE_PAIRS = re.compile(rf"NCCL_IB_QPS_PER_CONNECTION set by environment to {_NUMBER}")


class Port(NamedTuple):
    """A physical device. One of NCCL's devices is one port, or several that it merged."""

    #: Its place in its process's list.
    place: int
    name: str = ""
    #: From 1 where a name has several ports, and otherwise 0.
    number: int = 0
    #: IB or RoCE.
    link_layer: str = ""
    address: str = ""


class End(NamedTuple):
    """A NIC as NCCL knows it. Each process numbers its devices in its own way."""

    process: "Process"
    plugin: str
    device: int

    @property
    def host(self) -> str:
        return self.process.host


class Link(NamedTuple):
    """What the two lines of a connection have in common."""

    channel: int
    #: 0 for collectives, and more for sends and receives. None before NCCL 2.12.
    slot: int | None
    src: int
    src_gpu: str
    dst: int
    dst_gpu: str


@dataclass(eq=False, slots=True)
class Setup:
    """One thread's work on one communicator."""

    writer: Writer
    #: Known only if the thread is the one that makes the communicator.
    comm: Comm | None = None
    unlabelled: list["Half"] = field(default_factory=list)
    sent_on: set[int] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class Half:
    """A `[send]` or `[receive]` line."""

    link: Link
    sends: bool
    end: End
    setup: Setup
    #: Its communicator's address, which only RCCL logs.
    pointer: str | None
    #: The process's communicators when the line was written.
    live: tuple[Comm, ...]
    #: It is its thread's first send on its channel. Rings are connected first.
    first: bool
    use: str = ""
    #: The identities of the communicators that it could belong to. None may be known.
    comms: tuple[str, ...] = ()


class Process:
    def __init__(self, writer: Writer, start: int) -> None:
        self.name = writer.host
        self.pid = writer.pid
        #: The name, or something better where several hosts have that name.
        self.host = writer.host
        #: The places of its first and last records in the logs.
        self.start = self.stop = start
        self.addresses: dict[str, str] = {}
        #: By plugin and number: the `Using` line's ports, and the names that other lines give.
        self.listed: dict[str, dict[int, tuple[Port, ...]]] = {}
        self.named: dict[str, dict[int, str]] = defaultdict(dict)
        self.queue_pairs = 0
        self.comms: list[Comm] = []
        #: The identities of those that it ended and then made anew.
        self.replaced: set[str] = set()
        self.halves: list[Half] = []
        #: A channel and the order of its ranks. NCCL cuts long ones short.
        self.rings: list[tuple[Setup, int, list[int]]] = []
        self.calls = Calls()
        self.init_threads: set[str] = set()
        self._live: tuple[Comm, ...] = ()
        self._ended: list[Comm] = []
        self._setups: dict[str, Setup] = {}
        self._ends: dict[tuple[str, str], End] = {}
        self._comm_lines = 0

    @property
    def address(self) -> str:
        return next(iter(self.addresses.values()), "")

    def precedes(self, text: str) -> bool:
        """Whether this message starts another process that has the same host name and pid."""
        if not text.startswith(("Bootstrap", "NET/")) or not (match := _OWN_ADDRESS.search(text)):
            return False
        earlier = self.addresses.get(match[1])
        return earlier is not None and (earlier != match[2] or text.startswith("Bootstrap"))

    def read(self, writer: Writer, text: str) -> None:
        if text.startswith(("Channel", "Ring")):
            self._read_channel(self._setup(writer), text)
        elif text.startswith("Connected"):
            unlabelled = self._setup(writer).unlabelled
            while unlabelled:
                unlabelled.pop().use = "rings" if "all rings" in text else "trees"
        elif match := _NAMED.match(text):
            self.named[match[1]][int(match[2])] = match[3]
        elif match := _COMM.search(text):
            self._read_comm(writer, match)
        elif match := _QUEUE_PAIRS.match(text):
            self.queue_pairs = int(match[1])
        else:
            if match := _OWN_ADDRESS.search(text):
                self.addresses[match[1]] = match[2]
            if (match := _USING.match(text)) and (devices := _devices(match[2])):
                self.listed[match[1]] = devices

    def _setup(self, writer: Writer) -> Setup:
        setup = self._setups.get(writer.thread)
        if setup is None or setup.writer.gpu != writer.gpu:
            setup = self._setups[writer.thread] = Setup(writer)
        return setup

    def _read_channel(self, setup: Setup, text: str) -> None:
        at = text.find(" [")
        link = _link(text[:at] if at > 0 else text)
        via = _VIA.match(text, at + 1)
        if link and via:
            way, plugin, device, flags, pointer = via.groups()
            if not (end := self._ends.get((plugin, device))):
                end = self._ends[plugin, device] = End(self, plugin, int(device))
            first = link.channel not in setup.sent_on
            half = Half(link, way == "send", end, setup, pointer, self._live, first)
            self.halves.append(half)
            if link.slot or "/Shared" in flags:
                half.use = "p2p"
            # RCCL connects rings in slot 2 too.
            if link.slot == 2 or not half.use:
                setup.unlabelled.append(half)
        elif not link and (match := _RING.match(text)):
            self.rings.append((setup, int(match[1]), list(map(int, match[2].split()))))
        if link and "[rec" not in text:
            setup.sent_on.add(link.channel)

    def _read_comm(self, writer: Writer, match: re.Match[str]) -> None:
        pointer, rank, size, details, event = match.groups()
        if event in ("Abort", "Destroy"):
            self._ended += [comm for comm in self._live if comm.pointer == pointer]
            self._live = tuple(comm for comm in self._live if comm.pointer != pointer)
            return
        self._comm_lines += 1
        if self._comm_lines > MAX_COMM_LINES:
            raise InputError(
                f"process {self.pid:.20} of {self.name} logs more than {MAX_COMM_LINES:,} lines "
                "about new communicators, which is the limit; give the logs of one run"
            )
        earlier = [comm.identity for comm in self._ended if comm.size == int(size)]
        self.replaced.update(earlier)
        comm_id = _word_after("commId", details)
        origin = comm_id or str(len(earlier))
        if not comm_id and (child := _CHILD.search(details)):
            parent = self.calls.comms.get(child[1])
            origin = f"{parent and parent.identity}/{child[2]}"
        gpu = (writer.gpu, _word_after("busId", details))
        comm = Comm(pointer, int(rank), int(size), f"{origin}/{size}", bool(comm_id), *gpu)
        if comm not in self._live:
            self._live += (comm,)
            self.comms.append(comm)
            self.calls.comms[pointer] = comm
        self.init_threads.add(writer.thread)
        if event == "Init START":
            self._setups[writer.thread] = Setup(writer, comm)
        else:
            self._setup(writer).comm = comm
            del self._setups[writer.thread]


def _word_after(name: str, text: str) -> str:
    return text.partition(f" {name} ")[2].partition(" ")[0]


@lru_cache(1 << 16)
def _link(text: str) -> Link | None:
    if not (match := _LINK.match(text)) or text.startswith(" ->", match.end()):
        return None
    channel, slot, src, src_gpu, dst, dst_gpu = match.groups()
    return Link(int(channel), int(slot) if slot else None, int(src), src_gpu, int(dst), dst_gpu)


@lru_cache(1 << 10)
def _devices(text: str) -> dict[int, tuple[Port, ...]]:
    """Read `[0]mlx5_0:1/RoCE`, `[0]eth0:10.0.0.1<0>`, and `[0]={[0] …, [1] …}` of NCCL 2.20."""
    devices = {}
    for device in _DEVICE.finditer(text):
        ports = []
        for place, name, port, link_layer, address in _PORT.findall(device[2] or device[0]):
            several = port and (port != "1" or f"{name}:2/" in text)
            ports.append(Port(int(place), name, int(port) if several else 0, link_layer, address))
        if ports:
            devices[int(device[1])] = tuple(ports)
    return devices
