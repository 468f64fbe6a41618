"""A plan as policy routes for FRR's pbrd: for each router a file that adds them, and an undo file.

A policy belongs to the port that packets come in by. Its entries share one next-hop group for each
way out, since FRR spends a routing table on each. While that next hop is down the table is empty,
and packets fall through to the router's own routes.
"""

from collections import defaultdict
from pathlib import Path

from isn_controller.allocator.graph import NO_LINK
from isn_controller.control.forwarding import Forwarding
from isn_controller.errors import InputError
from isn_controller.fabric.addressing import numbered
from isn_controller.fabric.fabric import Fabric
from isn_controller.planning.solution import Solution
from isn_controller.planning.traffic import Demand

VERSION = 1
_MAX_ENTRIES = 700
_HEADING = "! ISN's policy routes for"
_LAB_ADDRESSES = "The topology gives no link its ips, so next hops are the lab's own addresses."

#: By port in: the link out for each match.
Policies = dict[int, dict[tuple[str, ...], int]]


def export(solution: Solution, folder: Path) -> tuple[int, list[str]]:
    """Write the files, and return how many routers have them, with any warnings."""
    fabric, warnings = solution.fabric, []
    if not any(link.ips for link in fabric.topology.links):
        fabric, warnings = Fabric(numbered(fabric.topology)), [_LAB_ADDRESSES]
    files = {}
    for switch, policies in _policies(solution).items():
        name = fabric.topology.switches[switch].name
        heading = f"{_HEADING} {name}, version {VERSION}."
        adding, undoing = _commands(fabric, policies)
        remarks = [f"! {warning}" for warning in warnings]
        files[f"{name}.conf"] = [f"{heading} Load with: vtysh -f {name}.conf", *remarks, *adding]
        files[f"undo/{name}.conf"] = [f"{heading} This file removes them.", *undoing]
    _write({folder / name: "\n".join(lines) + "\n" for name, lines in files.items()}, folder)
    return len(files) // 2, warnings


def _policies(solution: Solution) -> dict[int, Policies]:
    fabric, found = solution.fabric, defaultdict[int, Policies](lambda: defaultdict(dict))
    forwarding, paths = Forwarding(fabric), solution.allocation.paths.tolist()
    for flow, row in zip(solution.traffic.flows, solution.bundle.tolist(), strict=True):
        path = tuple(link for link in paths[row] if link != NO_LINK)
        for switch, ingress, link, _ in forwarding.choices(path, flow.dst):
            found[switch][ingress][_match(flow, fabric)] = link
    return found


def _match(flow: Demand, fabric: Fabric) -> tuple[str, ...]:
    return (
        f"src-ip {fabric.addresses[flow.src]}/32",
        f"dst-ip {fabric.addresses[flow.dst]}/32",
        f"ip-protocol {flow.protocol.name.lower()}",
        *[f"dst-port {flow.dst_port}"] * bool(flow.dst_port),
    )


def _commands(fabric: Fabric, policies: Policies) -> tuple[list[str], list[str]]:
    """Return one router's configuration, and its undoing."""
    groups, maps, bindings = list[str](), list[str](), list[str]()
    no_groups, no_maps, no_bindings = list[str](), list[str](), list[str]()
    for link in sorted({link for entries in policies.values() for link in entries.values()}):
        port = fabric.ports[link]
        if not (address := fabric.far_address(link)):
            raise InputError(f"the link at {port} has no ips, and a route needs its next hop")
        groups += [f"nexthop-group isn-to-{port.name}", f" nexthop {address}", "exit"]
        no_groups.append(f"no nexthop-group isn-to-{port.name}")
    for ingress, entries in sorted(policies.items()):
        port = fabric.ports[ingress ^ 1]
        if len(entries) > _MAX_ENTRIES:
            raise InputError(
                f"{port} would need {len(entries):,} policy routes, and FRR holds {_MAX_ENTRIES} "
                f"a port; keep the heaviest with --max-rules {_MAX_ENTRIES}"
            )
        name = f"isn-from-{port.name}"
        for sequence, (match, link) in enumerate(entries.items(), 1):
            maps += [f"pbr-map {name} seq {sequence}", *(f" match {part}" for part in match)]
            maps += [f" set nexthop-group isn-to-{fabric.ports[link].name}", "exit"]
        bindings += [f"interface {port.name}", f" pbr-policy {name}", "exit"]
        no_bindings += [f"interface {port.name}", f" no pbr-policy {name}", "exit"]
        no_maps.append(f"no pbr-map {name}")
    return groups + maps + bindings, no_bindings + no_maps + no_groups


def _write(files: dict[Path, str], folder: Path) -> None:
    try:
        for path in (*folder.glob("*.conf"), *folder.glob("undo/*.conf")):
            if (found := path.read_bytes()) == files.get(path, "").encode():
                continue
            if found.startswith(_HEADING.encode()):
                raise InputError(
                    f"{path} is from another plan, and its routes may be loaded; undo them and "
                    "delete that plan's files, or give another --export-dir"
                )
            if path in files:
                raise InputError(f"{path} is not ISN's to overwrite; give another --export-dir")
        (folder / "undo").mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            path.write_bytes(text.encode())
    except OSError as error:
        raise InputError(f"cannot write {error.filename}: {error.strerror}") from None
