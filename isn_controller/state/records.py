"""The controller's state as records that can be stored: names, and values that JSON can hold.

Ports and NICs go by name, so records outlive a change of topology. This is version 1 of the format.
Stores keep the keys under `orders/` with most care. `record_shapes` checks what they give back.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import MISSING, fields
from functools import lru_cache
from operator import attrgetter
from typing import Any

from isn_controller.controller import Controller
from isn_controller.errors import InputError
from isn_controller.flows.intents import Header, Intent, Protocol
from isn_controller.flows.table import STANDING, Flow
from isn_controller.routing.health import Cause
from isn_controller.topology.fabric import Fabric

log = logging.getLogger(__name__)

#: None removes a record.
Records = dict[str, Any]
#: What operators have ordered: a record for each job's standing intents, and lists of names.
JOB, DRAINED, DISABLED = "orders/job/", "orders/drained", "orders/disabled"
RELEASED = "orders/released"
#: What the controller has worked out: a record for each agent's flows, and the links that are out.
FLOWS, LINKS = "flows/", "links"
_OPTIONAL = [
    (field.name, field.default) for field in fields(Intent) if field.default is not MISSING
]
_optional_values = attrgetter(*(name for name, _ in _OPTIONAL))


def of_job(intents: Iterable[Intent], owner: str, fabric: Fabric) -> dict[str, Any]:
    return {"owner": owner, "intents": [_of_intent(intent, fabric) for intent in intents]}


def of_agents(controller: Controller, agents: Iterable[str]) -> Records:
    by_agent, fabric = controller.flows.by_agent, controller.fabric
    return {
        FLOWS + agent: [_of_flow(flow, fabric) for flow in by_agent.get(agent, {}).values()] or None
        for agent in agents
    }


def of_links(controller: Controller) -> Records:
    names, out = controller.fabric.port_names, controller.network.health.out
    return {LINKS: [[*names[2 * cable : 2 * cable + 2], why.value] for cable, why in out.items()]}


def obey(controller: Controller, orders: Mapping[str, Any]) -> None:
    """Put drains, disabled jobs and released switches in force."""
    cables = set()
    for target in orders.get(DRAINED) or ():
        with suppress(InputError):  # `notes_on` tells of it
            cables |= controller.network.cables_of([target])
    controller.network.health.drain(cables)
    controller.set_disabled(orders.get(DISABLED) or ())
    controller.set_released(set(orders.get(RELEASED) or ()))


def notes_on(controller: Controller, orders: Mapping[str, Any]) -> list[str]:
    """Return a note for each order that the controller's topology has no place for."""
    notes = []
    for target in orders.get(DRAINED) or ():
        try:
            controller.network.cables_of([target])
        except InputError as error:
            notes.append(f"the drain of {target} has no effect: {error}")
    for key, record in orders.items():
        if not record or not key.startswith(JOB):
            continue
        job = key.removeprefix(JOB)
        held = controller.flows.by_agent.get(STANDING + job, {})
        total = len(record["intents"])
        if len(held) < total:
            first = next(entry for entry in record["intents"] if entry["id"] not in held)
            why = _why_dropped(first, controller.fabric)
            notes.append(
                f"some standing intents of {job} have no effect "
                f"({total - len(held):,} of {total:,}): {why}"
            )
    return notes


def _why_dropped(entry: dict[str, Any], fabric: Fabric) -> str:
    try:
        _to_intent(entry, fabric)
    except InputError as error:
        return str(error)
    return "the controller had no room for them"


def restore(controller: Controller, records: Mapping[str, Any], now: float) -> list[str]:
    """Fill a new controller. Return a note for each order that its topology has no place for."""
    fabric, table = controller.fabric, controller.flows
    obey(controller, records)
    link_of = {name: link for link, name in enumerate(fabric.port_names)}
    for a, b, cause in records.get(LINKS) or ():
        if a in link_of and link_of.get(b) == link_of[a] ^ 1:
            controller.network.health.restore(link_of[a] // 2, Cause(cause), now)
    controller.network.update(now)

    flows = []
    for agent, entry in _entries(records):
        with suppress(InputError):
            flows.append(
                (entry.get("order", float("inf")), agent, _to_intent(entry, fabric), entry)
            )
    table.unsaved.update(key.removeprefix(FLOWS) for key in records if key.startswith(FLOWS))
    # The order decides which flow is striped, so it is kept too.
    for _, agent, intent, entry in sorted(flows, key=lambda flow: flow[0]):
        table.renew(
            agent, None if agent.startswith(STANDING) else now + controller.settings.lease_seconds
        )
        with suppress(InputError):
            bundle = table.put(agent, intent, entry.get("src_port_given", 0)).bundle
            path = tuple(link_of.get(name, -1) for name in entry.get("path", ()))
            if -1 not in path and controller.network.forwarding.is_path(path, *intent.header[:2]):
                bundle.home, bundle.steered = path, "steered" in entry
                for leg, port in entry.get("steered", ()):
                    bundle.ports[bundle.header._replace(src_port=leg)] = port
    return notes_on(controller, records)


def _entries(records: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each flow with its agent. Of standing ones, the orders say which exist."""
    for key, record in records.items():
        if record and key.startswith(JOB):
            agent = STANDING + key.removeprefix(JOB)
            placed = {entry["id"]: entry for entry in records.get(FLOWS + agent) or ()}
            yield from ((agent, placed.get(entry["id"], {}) | entry) for entry in record["intents"])
        elif record and key.startswith(FLOWS) and not key.startswith(FLOWS + STANDING):
            yield from ((key.removeprefix(FLOWS), entry) for entry in record)


def _of_intent(intent: Intent, fabric: Fabric) -> dict[str, Any]:
    src, dst, protocol, src_port, dst_port = intent.header
    header = [fabric.nic_names[src], fabric.nic_names[dst], int(protocol), src_port, dst_port]
    record = {"id": intent.id, "job": intent.job, "collective": intent.collective, "header": header}
    return record | _unusual(_optional_values(intent))


@lru_cache(maxsize=1024)
def _unusual(values: tuple[Any, ...]) -> dict[str, Any]:
    return {
        name: sorted(value) if isinstance(value, frozenset) else value
        for (name, default), value in zip(_OPTIONAL, values, strict=True)
        if value != default
    }


def _of_flow(flow: Flow, fabric: Fabric) -> dict[str, Any]:
    bundle, standing = flow.bundle, flow.agent.startswith(STANDING)
    record: dict[str, Any] = {"id": flow.intent.id} if standing else _of_intent(flow.intent, fabric)
    record["order"], record["path"] = bundle.serial, fabric.path_names(bundle.home)
    if bundle.header != flow.intent.header:
        record["src_port_given"] = bundle.header.src_port
    if bundle.steered:
        record["steered"] = [(leg.src_port, port) for leg, port in bundle.ports.items()]
    return record


def _to_intent(entry: dict[str, Any], fabric: Fabric) -> Intent:
    src, dst, protocol, src_port, dst_port = entry["header"]
    header = Header(fabric.nic(src), fabric.nic(dst), Protocol(protocol), src_port, dst_port)
    optional = {name: type(default)(entry[name]) for name, default in _OPTIONAL if name in entry}
    return Intent(entry["id"], entry["job"], entry["collective"], header, **optional)
