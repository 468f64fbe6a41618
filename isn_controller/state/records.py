"""The controller's state as records that can be stored: names, and values that JSON can hold.

Ports and NICs go by name, so records outlive a change of topology. Flows are stored by column,
each as one string: text a line a flow, and numbers as little-endian bytes in base64. Whatever reads
a record raises one of `DAMAGE` if it has another shape. This is version 2 of the format.
"""

import sys
from base64 import b64decode, b64encode
from collections.abc import Iterable
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isn_controller.allocator.graph import NO_LINK, BoolArray
from isn_controller.errors import InputError
from isn_controller.flows.agents import MAX_FLOWS
from isn_controller.flows.intents import (
    DST,
    INTENT_RANGES,
    INTENT_TYPES,
    PROTOCOL,
    SRC,
    STANDING,
    Columns,
    objects,
    select,
)
from isn_controller.flows.pages import PAGE_ROWS
from isn_controller.routing.health import Cause
from isn_controller.routing.next_hops import Links
from isn_controller.steering.hashes import StoredFit
from isn_controller.steering.linear import LinearFit
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.headers import Protocol

#: None removes a record.
Records = dict[str, Any]
#: What operators have ordered: a record for each job's standing intents, and lists of names.
JOB = "orders/job/"
DRAINED = "orders/drained"
DISABLED = "orders/disabled"
RELEASED = "orders/released"
#: What the controller has worked out: pages of the flow table, the links that are out, and a
#: record for each router whose hash is linear.
PAGE = "rows/"
LINKS = "links"
FITS = "fits/"
DAMAGE = (LookupError, TypeError, ValueError, AttributeError, OverflowError)
_NUMBERS = {name: kind for name, kind in INTENT_TYPES.items() if kind is not object}
del _NUMBERS["header"]
#: These are left out where all are 0.
_OF_QUEUE_PAIRS = {name: _NUMBERS.pop(name) for name in ("qp_number", "peer_qp_number", "turn")}
#: The API takes any of its numbers as a taken port.
TAKEN_PORTS_BELOW = 1 << 32
_PORT_LISTS = {"stripe_ports": tuple, "taken_ports": frozenset}


def of_intents(intents: Columns, nic_names: list[str]) -> dict[str, str]:
    header = intents["header"]
    record = {name: "\n".join(intents[name].tolist()) for name in ("id", "job", "collective")}
    for name, end in (("src", SRC), ("dst", DST)):
        record[name] = "\n".join(map(nic_names.__getitem__, header[:, end].tolist()))
    record["transport"] = _packed(header[:, PROTOCOL:], np.uint16)
    record |= {name: _packed(intents[name], kind) for name, kind in _NUMBERS.items()}
    if intents["qp_number"].any():
        record |= {name: _packed(intents[name], kind) for name, kind in _OF_QUEUE_PAIRS.items()}
    return record | {name: _port_lines(intents[name]) for name in _PORT_LISTS}


def to_intents(record: dict[str, str], fabric: Fabric) -> tuple[Columns, str]:
    """With the columns comes why a NIC is unknown, if one is. Its index is then -1."""
    ids = record["id"].split("\n")
    intents: Columns = {"id": objects(ids)}
    for name in ("job", "collective"):
        intents[name] = objects(map(sys.intern, _lines(record[name], len(ids))))
    for name, kind in _NUMBERS.items():
        intents[name] = _unpacked(record[name], kind).reshape(len(ids))
    for name, kind in _OF_QUEUE_PAIRS.items():
        stored = _unpacked(record[name], kind) if name in record else np.zeros(len(ids), kind)
        intents[name] = stored.reshape(len(ids))
    intents["why_no_offer"] = np.full(len(ids), "", object)  # its agent will say it again
    for name, (_, low, high) in INTENT_RANGES.items():
        _require(
            low <= intents[name].min() <= intents[name].max() <= high, f"{name} is out of range"
        )
    for name, kind in _PORT_LISTS.items():
        intents[name] = _port_lists(record[name], len(ids), kind)
    header = intents["header"] = np.empty((len(ids), 5), np.int32)
    header[:, PROTOCOL:] = _unpacked(record["transport"], np.uint16).reshape(len(ids), 3)
    is_known = (header[:, PROTOCOL] == Protocol.TCP) | (header[:, PROTOCOL] == Protocol.UDP)
    _require(is_known.all(), "a protocol is wrong")
    unknown = ""
    for name, end in (("dst", DST), ("src", SRC)):
        names = _lines(record[name], len(ids))
        nics = dict.fromkeys(names, -1)
        for each in reversed(nics):
            try:
                nics[each] = fabric.nic(each)
            except InputError as error:
                unknown = str(error)
        header[:, end] = np.fromiter(map(nics.__getitem__, names), np.int32, len(ids))
    return intents, unknown


def has_ends(intents: Columns) -> BoolArray:
    header = intents["header"]
    return np.asarray((header[:, : DST + 1] >= 0).all(axis=1) & (header[:, SRC] != header[:, DST]))


def count_intents(job: dict[str, Any]) -> int:
    return int(job["columns"]["id"].count("\n")) + 1


def of_page(columns: Columns, part: slice, nic_names: list[str], port_names: list[str]) -> Any:
    """`port_names` ends with an empty one, for NO_LINK."""
    page = select(columns, part)
    if not len(page["row"]):
        return None
    record: dict[str, Any] = {name: "\n".join(page[name].tolist()) for name in ("agent", "id")}
    record["slot"] = _packed(page["row"] % PAGE_ROWS, np.uint8)
    record["path"] = "\n".join(map(port_names.__getitem__, page["home"].ravel().tolist()))
    if not page["standing"].all():
        own = select(page, ~page["standing"])
        record["columns"] = of_intents(own, nic_names)
        record["given_port"] = _packed(own["given_port"], np.uint16)
        record["steered"] = _port_lines(sum(pairs or (), ()) for pairs in own["steered"])
    return record


def to_page(
    number: int | None, record: dict[str, Any], fabric: Fabric
) -> tuple[Columns, Columns | None]:
    """Return the `row`, `agent`, `id` and `home` of all its flows; and if agents have some, their
    intents, with `given_port`, `steered`, and their `place` in the page."""
    ids = record["id"].split("\n")
    agents = list(map(sys.intern, _lines(record["agent"], len(ids))))
    rows = np.zeros(len(ids), np.int64)
    if number is not None:
        slots = _unpacked(record["slot"], np.uint8).reshape(len(ids)).astype(np.int64)
        rows = number * PAGE_ROWS + slots
        fits = slots[-1] < PAGE_ROWS and 0 < rows[0] <= 2 * MAX_FLOWS
        _require(fits and (slots[1:] > slots[:-1]).all(), "its rows are wrong")
    names = record["path"].split("\n")
    links = np.fromiter(map(fabric.link_from.get, names, repeat(NO_LINK)), np.int32, len(names))
    links = links.reshape(len(ids), -1)[:, : 2 * fabric.graph.tiers]
    home = np.full((len(ids), 2 * fabric.graph.tiers), NO_LINK, np.int32)
    home[:, : links.shape[1]] = links
    placed = {"row": rows, "agent": objects(agents), "id": objects(ids), "home": home}
    if "columns" not in record:
        _require(all(agent.startswith(STANDING) for agent in set(agents)), "it lacks intents")
        return placed, None
    own, _ = to_intents(record["columns"], fabric)
    own["place"] = np.flatnonzero([not agent.startswith(STANDING) for agent in agents])
    _require(np.array_equal(placed["id"][own["place"]], own["id"]), "its ids differ")
    own["given_port"] = _unpacked(record["given_port"], np.uint16).reshape(len(own["id"]))
    ports = _port_lists(record["steered"], len(own["id"]), tuple)
    own["steered"] = objects(
        list(zip(each[::2], each[1::2], strict=True)) or None for each in ports
    )
    return placed, own


def of_links(out: dict[int, Cause], port_names: list[str]) -> list[list[str]]:
    return [[*port_names[2 * cable : 2 * cable + 2], why.value] for cable, why in out.items()]


def to_links(record: Any, fabric: Fabric) -> dict[int, Cause]:
    _require(isinstance(record, list), "it is not a list")
    link_from, found = fabric.link_from, {}
    for entry in record:
        a, b, cause = *to_names(entry[:2]), Cause(*entry[2:])
        if a in link_from and link_from.get(b) == link_from[a] ^ 1:
            found[link_from[a] // 2] = cause
    return found


def of_fits(fits: list[StoredFit], port_names: list[str]) -> list[dict[str, list[str]]] | None:
    return [
        {
            "members": [port_names[link] for link in members],
            "links": [port_names[link] for link in links],
            "relations": [f"{relation:x}" for relation in relations],
        }
        for members, links, relations in fits
    ] or None


def to_fits(record: Any, fabric: Fabric) -> list[tuple[Links, LinearFit]]:
    """A group is left out if the topology no longer has all its ports."""
    _require(isinstance(record, list), "it is not a list")
    found = []
    for entry in record:
        members, links = (
            [fabric.link_from.get(name, NO_LINK) for name in to_names(entry[key])]
            for key in ("members", "links")
        )
        relations = [int(text, 16) for text in to_names(entry["relations"])]
        _require(len(set(entry["links"])) == len(links), "a link is given twice")
        if NO_LINK not in members + links:
            found.append((tuple(sorted(members)), LinearFit(links, relations)))
    return found


def to_names(record: Any) -> list[str]:
    is_names = isinstance(record, list) and all(isinstance(name, str) for name in record)
    _require(is_names, "it is not a list of names")
    return list(record)


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def _lines(text: str, count: int) -> list[str]:
    lines = text.split("\n")
    _require(len(lines) == count, "its columns differ in length")
    return lines


def _packed(values: NDArray[Any], kind: Any) -> str:
    return b64encode(values.astype(np.dtype(kind).newbyteorder("<")).tobytes()).decode()


def _unpacked(text: str, kind: Any) -> NDArray[Any]:
    return np.frombuffer(b64decode(text), np.dtype(kind).newbyteorder("<"))


def _port_lines(lists: Iterable[Iterable[int]]) -> str:
    return "\n".join([" ".join(map(str, ports)) if ports else "" for ports in lists])


def _port_lists(text: str, count: int, kind: Any) -> NDArray[Any]:
    lines = _lines(text, count)
    lists = {line: kind(map(int, line.split())) for line in set(lines)}
    end = TAKEN_PORTS_BELOW if kind is frozenset else 1 << 16
    _require(all(0 <= port < end for ports in lists.values() for port in ports), "a port is wrong")
    return objects(map(lists.__getitem__, lines))
