"""Matching an NCCL log's hosts and NICs to the topology's."""

import re
from collections import Counter, defaultdict
from pathlib import Path

from isn_controller.errors import InputError, some
from isn_controller.textfile import read_text
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.headers import ROCE_PORT, Protocol
from isn_controller.topology.lines import split_lines
from isn_tools.plan.nccl_log import End, NcclLog, read_logs
from isn_tools.plan.traffic import Demand, Traffic

USES = ("rings", "trees", "p2p")


def read_nccl(paths: list[Path], fabric: Fabric, maps: list[str], uses: list[str]) -> Traffic:
    if unknown := set(uses) - set(USES):
        raise InputError(f"--nccl-use takes {', '.join(USES)}, not {min(unknown)!r}")
    log, name = read_logs(paths), some([str(path) for path in paths])
    if log.lost and not log.connections:
        raise InputError(
            f"{name}: no `[send]` line can be joined to its receiver; give all ranks' logs"
        )
    connections = [connection for connection in log.connections if connection.use in uses]
    if log.connections and not connections:
        raise InputError(
            f"{name}: no connection was made for {' or '.join(uses)}; change --nccl-use"
        )
    if not connections:
        raise InputError(
            f"{name}: no `[send] via NET` lines; run the job on two or "
            "more hosts with NCCL_DEBUG=INFO, and keep INIT in any NCCL_DEBUG_SUBSYS"
        )
    traffic = Traffic(closed_library=True)
    ends = sorted({end for connection in connections for end in connection[:2]})
    nics = _Matcher(log, fabric, _read_maps(maps)).match(ends, traffic.notes)
    for src, dst, use in connections:
        flow = Demand(nics[src], nics[dst], "nccl", use, protocol_stated="Socket" in src.plugin)
        if "IB" in src.plugin:
            flow = flow._replace(protocol=Protocol.UDP, dst_port=ROCE_PORT, protocol_stated=True)
        if flow.src != flow.dst:
            traffic.add(flow)
    if not traffic.flows:
        raise InputError(f"{name}: every connection starts and ends at the same NIC; check --map")
    if len(counts := Counter(connection.use for connection in connections)) > 1:
        listed = ", ".join(f"{count} for {use}" for use, count in counts.items())
        traffic.notes.append(
            f"The log's connections ({listed}) are all taken as busy, though a collective uses "
            "one kind at a time; choose with --nccl-use."
        )
    if set(uses) != set(USES):
        traffic.notes.append(
            "NCCL logs a connection once, so one that rings and trees share counts under the "
            "kind that came first."
        )
    if log.guessed:
        traffic.notes.append(f"The receiving NIC of {log.guessed} connections had to be guessed.")
    if log.lost:
        traffic.notes.append(
            f"{log.lost} connections were left out, because the logs do not show which host "
            "received them. Logs of all ranks, from a release that prints commId, would."
        )
    return traffic


def _read_maps(maps: list[str]) -> dict[str, str]:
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


class _Matcher:
    def __init__(self, log: NcclLog, fabric: Fabric, mapping: dict[str, str]) -> None:
        self._log, self._fabric, self._mapping = log, fabric, mapping
        self._by_address = {address: nic for nic, address in enumerate(fabric.addresses)}
        self._by_short_name = defaultdict(list)
        for host in fabric.host_nics:
            self._by_short_name[host.casefold().partition(".")[0]].append(host)

    def match(self, ends: list[End], notes: list[str]) -> dict[End, int]:
        """Return each end's NIC: by mapping, address or name, and failing those by its number."""
        fabric, nics, by_number = self._fabric, {}, 0
        hosts, devices = dict[str, None](), list[str]()
        unused = set(self._mapping)
        for end in ends:
            name, address = self._log.devices.get(end, ("", ""))
            keys = (f"{end.host}:{end.device}", f"{end.host}:{name}", str(end.device), name)
            unused -= {end.host, *keys}
            target = next((self._mapping[key] for key in keys if key in self._mapping), None)
            if target and ":" in target:
                nics[end] = self._mapped(target)
            elif not target and (nic := self._at(address, end.host)) is not None:
                nics[end] = nic
            elif not (host := self._host(end.host)):
                hosts[end.host] = None
            elif target:
                nics[end] = self._mapped(f"{host}:{target}")
            elif named := [nic for nic in fabric.host_nics[host] if fabric.nics[nic].name == name]:
                nics[end] = named[0]
            elif end.device < len(fabric.host_nics[host]):
                nics[end] = fabric.host_nics[host][end.device]
                by_number += len(fabric.host_nics[host]) > 1
            else:
                devices.append(f"{end.host}:{end.device}" + f" ({name})" * bool(name))
        self._refuse(list(hosts), devices)
        if unused:
            notes.append(f"These --map entries match nothing in the log: {some(sorted(unused))}.")
        if by_number:
            notes.append(
                "NCCL's device n is taken to be a host's n-th NIC; change that with --map."
            )
        return nics

    def _at(self, address: str, logged_host: str) -> int | None:
        """Return the NIC with this address, unless the host's name says that it is another's."""
        nic = self._by_address.get(address)
        agrees = nic is not None and self._host(logged_host) in (None, self._fabric.nics[nic].node)
        return nic if agrees else None

    def _mapped(self, target: str) -> int:
        try:
            return self._fabric.nic(target)
        except InputError as error:
            raise InputError(f"--map: {error}") from None

    def _host(self, logged: str) -> str | None:
        fabric = self._fabric
        if (name := self._mapping.get(logged, logged)) in fabric.host_nics:
            return name
        if len(alike := self._by_short_name[name.casefold().partition(".")[0]]) == 1:
            return str(alike[0])
        if logged in self._mapping:
            return fabric.nics[self._mapped(name)].node
        nic = self._by_address.get(self._log.addresses.get(logged, logged))
        return None if nic is None else fabric.nics[nic].node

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
