"""A fabric's hosts as arrays: what each has, and where it sits."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from isn_controller.allocator.graph import labels
from isn_controller.errors import InputError, suggestion
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.inventory import inventory_of
from isn_tools.place.sites import pooled


class Pool:
    """Arrays are by host, in the topology's order."""

    def __init__(self, fabric: Fabric) -> None:
        self.fabric = fabric = pooled(fabric)
        graph, hosts = fabric.graph, fabric.topology.hosts
        if not hosts:
            raise InputError(f"{fabric.topology.name} has no hosts")
        self.names = [host.name for host in hosts]
        self.inventory = [
            inventory_of(host)._replace(gpus=len(fabric.gpu_nics(host.name))) for host in hosts
        ]
        gpus, site, vendor, _, speed, memory, watts, idle = zip(*self.inventory, strict=True)
        self.gpus, self.site, self.vendor = np.array(gpus), np.array(site), np.array(vendor)
        self.speed, self.memory_bytes, self.watts = map(np.array, (speed, memory, watts))
        self.idle_watts = np.where(idle, idle, watts)

        cabled = graph.nic_link >= 0
        #: These three are by NIC.
        self.nic_bps = np.append(graph.capacity_bps, 0)[graph.nic_link]
        self.leaf = np.where(cabled, np.append(graph.head, -1)[graph.nic_link], -1)
        self.host_of = np.repeat(np.arange(len(hosts)), [len(host.nics) for host in hosts])
        for_gpus = [role == "gpu" for role in fabric.roles]
        self.host_bps = np.bincount(self.host_of, self.nic_bps * for_gpus, len(hosts))
        live, leaf = (self.nic_bps > 0).tolist(), self.leaf.tolist()
        own = [
            [nic for nic in fabric.host_nics[name] if for_gpus[nic] and leaf[nic] >= 0]
            for name in self.names
        ]
        self.rails = np.array(list(map(len, own)))
        #: By host and rail. A live NIC stands in for one that is dead or missing.
        self.nics = np.zeros((len(hosts), max(self.rails.max(), 1)), np.int32)
        for row, nics in zip(self.nics, own, strict=True):
            if usable := [nic for nic in nics if live[nic]]:
                row[:] = [
                    nics[rail]
                    if rail < len(nics) and live[nics[rail]]
                    else usable[rail % len(usable)]
                    for rail in range(len(row))
                ]
        #: By host and rail: whether the NIC there is the rail's own.
        self.on_rail = np.array(
            [
                [rail < len(nics) and live[nics[rail]] for rail in range(self.nics.shape[1])]
                for nics in own
            ]
        )
        if any(link.down for link in fabric.topology.links):
            links = tuple(link for link in fabric.topology.links if not link.down)
            joined = Fabric(replace(fabric.topology, links=links)).graph.pod[-1]
        else:
            joined = graph.pod[-1]
        #: A label that hosts share if live links join one of their rails: the one that most have.
        self.part = np.append(joined, -1)[
            self.leaf[self.nics[:, self.on_rail.sum(axis=0).argmax()]]
        ]
        first = [leaf[nics[0]] if nics else 0 for nics in own]
        #: By level and host: a label for its set of leaves, and then for each wider pod.
        self.group = np.array(
            [
                labels(tuple(leaf[nic] for nic in nics) for nics in own),
                *(labels(pod[first].tolist()) for pod in graph.pod[2:] if len(pod)),
            ]
        )
        #: Hosts that are sorted by this stand near their neighbours.
        self.place = np.argsort(np.lexsort(self.group))
        #: Hosts with one label can stand in for one another.
        rates = self.nic_bps[self.nics].tolist()
        self.kind = labels(
            zip(self.group[0].tolist(), self.inventory, map(tuple, rates), strict=True)
        )

    @cached_property
    def _by_name(self) -> dict[str, int]:
        short = [name.casefold().partition(".")[0] for name in self.names]
        found: dict[str, int] = {}
        for names in (short, [name.casefold() for name in self.names], self.names):
            once: dict[str, int] = {}
            for host, name in enumerate(names):
                once[name] = -1 if name in once else host
            found |= once
        return found

    def find(self, name: str) -> int | None:
        """Letter case and a domain are passed over, where that leaves no doubt."""
        spellings = (name, name.casefold(), name.casefold().partition(".")[0])
        host = next((self._by_name[each] for each in spellings if each in self._by_name), -1)
        return host if host >= 0 else None

    def named(self, names: Iterable[str]) -> list[int]:
        hosts = []
        for name in names:
            if (host := self.find(name)) is None:
                raise InputError(f"unknown host {name!r:.80}{suggestion(name, self.names)}")
            hosts.append(host)
        return list(dict.fromkeys(hosts))
