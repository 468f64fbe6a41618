"""Matching the hosts and devices of an NCCL log to the topology's NICs."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from isn_controller.errors import InputError, some
from isn_controller.textfile import read_text
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.lines import split_lines
from isn_tools.plan.nccl_process import End, Port, Process


def read_maps(maps: list[str]) -> dict[str, str]:
    mapping: dict[str, str] = {}
    for entry in maps:
        path = Path(entry)
        lines = entry.split(",") if "=" in entry else split_lines(path, read_text(path))
        for number, line in enumerate(lines, 1):
            words = re.split(r"[\s=,;]+", line.partition("#")[0].strip())
            place = "--map" if "=" in entry else f"{entry}:{number}"
            if any(words) and (len(words) != 2 or not all(words)):
                raise InputError(f"{place}: cannot use {line!r:.80}; write it like node-a=h1")
            if any(words) and mapping.setdefault(words[0], words[1]) != words[1]:
                raise InputError(f"{place}: {words[0]} is mapped twice")
    return mapping


class Devices:
    """The ports behind NCCL's device numbers."""

    def __init__(self, processes: list[Process]) -> None:
        #: Ends whose ports come from other processes' lines, and fused ones that no line names.
        self.borrowed: set[End] = set()
        self.fused: set[End] = set()
        self._processes = processes
        self._on_host = defaultdict(list)
        for process in processes:
            self._on_host[process.host].append(process)
        self._agreed: dict[tuple[str | None, str, int], tuple[Port, ...]] = {}

    def ports(self, end: End) -> tuple[Port, ...]:
        if ports := _logged(*end):
            return ports
        listed = _listed(end.process, end.plugin)
        # From NCCL 2.24, fused devices are numbered after the ports, and most are two neighbours.
        first = 2 * (end.device - len(listed))
        if first in listed and first + 1 in listed:
            self.fused.add(end)
            return listed[first] + listed[first + 1]
        if not listed and (ports := self._of_others(end.host, end) or self._of_others(None, end)):
            self.borrowed.add(end)
            return ports
        return (Port(end.device),)

    def _of_others(self, host: str | None, end: End) -> tuple[Port, ...]:
        """Return the ports that this number has on a host, or on all, if their processes agree."""
        key = (host, end.plugin, end.device)
        if key not in self._agreed:
            others = self._processes if host is None else self._on_host[host]
            found = {_logged(other, end.plugin, end.device) for other in others} - {()}
            ports = found.pop() if len(found) == 1 else ()
            self._agreed[key] = tuple(port._replace(address="") for port in ports)
        return self._agreed[key]


def _listed(process: Process, plugin: str) -> dict[int, tuple[Port, ...]]:
    """Plugins that derive from NCCL's list their devices as IB, whatever they call themselves."""
    if plugin in process.listed or re.search("Socket|Libfabric|OFI", plugin):
        return process.listed.get(plugin, {})
    return process.listed.get("IB", {})


def _logged(process: Process, plugin: str, device: int) -> tuple[Port, ...]:
    listed = _listed(process, plugin)
    if device in listed:
        return listed[device]
    names = process.named[plugin].get(device)
    if not names and plugin != "Socket":
        names = process.named["IB"].get(device)
    ports = [port for each in listed.values() for port in each]
    found: list[Port] = []
    for name in names.split("+") if names else ():
        fitting = (port for port in ports if port.name == name and port not in found)
        found.append(next(fitting, Port(device, name)))
    return tuple(found)


class Matcher:
    def __init__(self, fabric: Fabric, mapping: dict[str, str]) -> None:
        self._fabric = fabric
        self._mapping = mapping
        self.unused = set(mapping)
        #: Ends whose NIC was chosen by its place among its host's.
        self.by_place: set[End] = set()
        self._by_short_name = defaultdict(list)
        for host in fabric.host_nics:
            self._by_short_name[_short(host)].append(host)

    def is_host(self, name: str) -> bool:
        return name in self._mapping or _short(name) in self._by_short_name

    def match(self, ports: dict[End, tuple[Port, ...]]) -> dict[End, list[int]]:
        """Return each end's NICs: by mapping, address or name, and failing those by place."""
        nics: dict[End, list[int]] = {}
        unnamed: dict[str, dict[End, tuple[Port, ...]]] = defaultdict(dict)
        strangers: dict[str, None] = {}
        for end, own in ports.items():
            host = self._host(end.process)
            whole = self._mapped(end, str(end.device), host)
            parts = [whole] if whole else [self._named(end, port, host) for port in own]
            if all(parts):
                nics[end] = [nic for part in parts for nic in part]
            elif host:
                unnamed[host][end] = own
            else:
                strangers[end.host] = None
        for host, ends in unnamed.items():
            nics |= self._placed(host, ends)
        missing = {_describe(end, ports[end]): None for end in nics if not nics[end]}
        self._refuse(list(strangers), list(missing))
        return nics

    def _lookup(self, keys: Iterable[str]) -> str | None:
        found = [key for key in keys if key in self._mapping]
        self.unused.difference_update(found)
        return self._mapping[found[0]] if found else None

    def _host(self, process: Process) -> str | None:
        """A name counts for more than an address, unless several hosts have that name."""
        fabric = self._fabric
        own = self._lookup([f"{process.name}/{process.pid}", process.address])
        target = own or self._lookup([process.name])
        name = target or process.name
        nic = fabric.nic_at.get(process.address, fabric.nic_at.get(name))
        if nic is not None and process.host != process.name and not own:
            return fabric.nics[nic].node
        if name in fabric.host_nics:
            return name
        if len(alike := self._by_short_name.get(_short(name), [])) == 1:
            return str(alike[0])
        if target:
            nic = self._nic(target)
        return None if nic is None else fabric.nics[nic].node

    def _mapped(self, end: End, device: str, host: str | None) -> list[int]:
        target = self._lookup([f"{end.host}:{device}", f"{end.process.name}:{device}", device])
        if target and ":" in target:
            host, _, target = target.partition(":")
        if not target or not host:
            return []
        return [self._nic(f"{host}:{name}") for name in target.split("+")]

    def _named(self, end: End, port: Port, host: str | None) -> list[int]:
        fabric = self._fabric
        if mapped := self._mapped(end, port.name, host):
            return mapped
        nic = fabric.nic_at.get(port.address) if port.address else None
        if nic is not None and host in (None, fabric.nics[nic].node):
            return [nic]
        own = fabric.host_nics[host] if host else []
        nics = [nic for nic in own if fabric.nic_entries[nic].rdma == port.name]
        nics = nics or [nic for nic in own if fabric.nics[nic].name == port.name]
        return nics[port.number - 1 : port.number] if port.number and len(nics) > 1 else nics

    def _placed(self, host: str, ends: dict[End, tuple[Port, ...]]) -> dict[End, list[int]]:
        """Take a host's n-th device for its n-th GPU NIC, or for both ports if they are bonded."""
        used = sorted({port for ports in ends.values() for port in ports})
        listed = max(len(_listed(end.process, end.plugin)) for end in ends)
        units = list(dict.fromkeys(self._fabric.gpu_nics(host)))
        single = sorted({nic for unit in units for nic in unit})
        if listed >= len(single) or len(used) > len(units) or max(map(len, ends.values())) > 1:
            units = [(nic,) for nic in single]
        places = {port: port.place for port in used}
        named = [port for port in used if port.name]
        if len({port.place for port in named}) < len({port[1:3] for port in named}):
            # Each process lists other devices, so only their names give an order.
            names = sorted({port[1:3] for port in named}, key=lambda each: (len(each[0]), each))
            places |= {port: names.index(port[1:3]) for port in named}
        elif listed > len(units) == len(set(places.values())):
            # The list holds devices that the job does not use, such as a front-end NIC.
            order = sorted(set(places.values()))
            places = {port: order.index(port.place) for port in used}
        if len(self._fabric.host_nics[host]) > 1:
            self.by_place.update(ends)
        nics: dict[End, list[int]] = {end: [] for end in ends}
        for end, ports in ends.items():
            if all(places[port] < len(units) for port in ports):
                nics[end] = [nic for port in ports for nic in units[places[port]]]
        return nics

    def _nic(self, target: str) -> int:
        try:
            return self._fabric.nic(target)
        except InputError as error:
            raise InputError(f"--map: {error}") from None

    def _refuse(self, hosts: list[str], devices: list[str]) -> None:
        topology, problems = self._fabric.topology, []
        if hosts:
            problems.append(
                f"{topology.name} lacks these hosts of the log: {some(hosts, 20)}; say which they "
                f"are, like --map {hosts[0]}={topology.hosts[0].name}, or give a file of such pairs"
            )
        if devices:
            problems.append(
                f"{topology.name} has too few NICs for these devices of the log: "
                f"{some(devices, 20)}; add them, or map them like "
                f"--map {devices[0].split()[0]}={topology.hosts[0].nics[0].name}"
            )
        if problems:
            raise InputError("\n".join(problems))


def _short(host: str) -> str:
    """Return a name without its domain. An address stays whole."""
    return host if host.replace(".", "").isdecimal() else host.casefold().partition(".")[0]


def _describe(end: End, ports: tuple[Port, ...]) -> str:
    names = "+".join(port.name for port in ports)
    return f"{end.host}:{end.device} ({names})" if names else f"{end.host}:{end.device}"
