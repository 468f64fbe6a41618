"""Regular Clos fabrics from a few numbers."""

from ipaddress import IPv4Address
from itertools import count
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from isn_controller.errors import InputError
from isn_controller.topology.hashing import HashEntry
from isn_controller.topology.model import Host, Link, Nic, Port, Switch, Topology
from isn_controller.topology.units import parse_rate

#: 131,072 GPUs with two ports each, under three full tiers, have 786,432 links.
MAX_LINKS = 1 << 20
MAX_NICS = 1 << 18
MAX_SWITCHES = 1 << 16
#: Of the inventory, as text, times the hosts that each get a copy.
MAX_INVENTORY_CHARACTERS = 64 << 20
_FIRST_ADDRESS = int(IPv4Address("10.0.0.0"))

Rate = Annotated[float, BeforeValidator(lambda value: parse_rate(str(value)))]
Count = Annotated[int, Field(ge=1, le=MAX_LINKS)]
GpuCount = Annotated[int, Field(ge=0, le=4096)]
RuleCount = Annotated[int, Field(ge=0, le=10**9)]


class ClosInventory(BaseModel):
    """What every host has."""

    model_config = ConfigDict(extra="allow", frozen=True)

    gpus: GpuCount | None = None


class Clos(BaseModel):
    """The `clos:` block. `leaves` and `spines` count one pod's; `cores` join the pods."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    leaves: Count
    spines: Count
    hosts_per_leaf: Count
    rate: Rate
    uplink_rate: Rate | None = None
    core_rate: Rate | None = None
    pods: Count = 1
    cores: Annotated[int, Field(ge=0, le=MAX_LINKS)] = 0
    rails: Count = 1
    parallel: Count = 1
    max_rules: RuleCount | None = None
    hash: HashEntry | None = None
    inventory: ClosInventory = ClosInventory()

    @model_validator(mode="after")
    def _fits_together(self) -> "Clos":
        if self.leaves % self.rails:
            raise InputError(f"leaves ({self.leaves}) must be a multiple of rails ({self.rails})")
        if self.cores % self.spines:
            raise InputError(f"cores ({self.cores}) must be a multiple of spines ({self.spines})")
        if self.pods > 1 and not self.cores:
            raise InputError(f"{self.pods} pods need cores to join them")
        per_leaf = self.hosts_per_leaf + self.spines * self.parallel
        links = self.pods * (self.leaves * per_leaf + self.cores * self.parallel)
        nics = self.pods * self.leaves * self.hosts_per_leaf
        switches = self.pods * (self.leaves + self.spines) + self.cores
        inventory = len(self.inventory.model_dump_json()) * (nics // self.rails)
        for number, noun, limit in (
            (links, "links", MAX_LINKS),
            (nics, "NICs", MAX_NICS),
            (switches, "switches", MAX_SWITCHES),
            (inventory, "characters of inventory", MAX_INVENTORY_CHARACTERS),
        ):
            if number > limit:
                raise InputError(f"this fabric has {number:,} {noun}; the limit is {limit:,}")
        return self

    def build(self, name: str) -> Topology:
        """Return the fabric. Ports count from 1, downlinks first; each leaf has its own subnet."""
        leaves = [f"leaf{i + 1}" for i in range(self.pods * self.leaves)]
        spines = [f"spine{i + 1}" for i in range(self.pods * self.spines)]
        cores = [f"core{i + 1}" for i in range(self.cores)]
        numbers = {switch: map(str, count(1)) for switch in (*leaves, *spines, *cores)}

        def next_port(switch: str) -> Port:
            return Port(switch, next(numbers[switch]))

        block = 1 << self.hosts_per_leaf.bit_length()
        if len(leaves) < 1 << 16:
            block = max(block, 256)
        hosts: list[Host] = []
        links, inventory = [], self.inventory.model_dump(exclude_none=True)
        for first in range(0, len(leaves), self.rails):
            for slot in range(1, self.hosts_per_leaf + 1):
                host = f"h{len(hosts) + 1}"
                nics = []
                for leaf in range(first, first + self.rails):
                    address = IPv4Address(_FIRST_ADDRESS + (leaf + 1) * block + slot)
                    nics.append(Nic(f"eth{leaf - first}", str(address)))
                    links.append(
                        Link(Port(host, nics[-1].name), next_port(leaves[leaf]), self.rate)
                    )
                hosts.append(Host(host, tuple(nics), inventory))

        def join(lower: str, uppers: list[str], rate_bps: float) -> None:
            for upper in uppers:
                for _ in range(self.parallel):
                    links.append(Link(next_port(lower), next_port(upper), rate_bps))

        uplink_rate = self.uplink_rate or self.rate
        for i, lower in enumerate(leaves):
            first = i // self.leaves * self.spines
            join(lower, spines[first : first + self.spines], uplink_rate)
        per_plane = self.cores // self.spines
        for i, lower in enumerate(spines):
            first = i % self.spines * per_plane
            join(lower, cores[first : first + per_plane], self.core_rate or uplink_rate)

        step = 10 ** max(2, len(str(max(len(leaves), len(spines)))))
        crc = self.hash.crc if self.hash else None
        switches = tuple(
            Switch(switch, tier * step + i + 1, max_rules=self.max_rules, hash=crc)
            for tier, names in enumerate((leaves, spines, cores))
            for i, switch in enumerate(names)
        )
        return Topology(name, switches, tuple(hosts), tuple(links))


def fat_tree(k: int) -> dict[str, int]:
    """Return the `clos:` counts of a fat tree built from k-port switches."""
    if k < 2 or k % 2:
        raise InputError(f"a fat tree needs an even port count, not {k}")
    half = k // 2
    return {"pods": k, "leaves": half, "spines": half, "hosts_per_leaf": half, "cores": half**2}
