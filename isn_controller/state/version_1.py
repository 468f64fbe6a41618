"""Reading the records of version 1, which had an object for each flow, as those of today."""

from dataclasses import MISSING, fields
from itertools import groupby
from typing import Annotated, Any

import numpy as np
from pydantic import (
    BaseModel,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    TypeAdapter,
    create_model,
)

from isn_controller.flows.intents import STANDING, Columns, Intent, columns_of, objects
from isn_controller.state import records
from isn_controller.topology.headers import Header, Protocol

#: A record for each agent.
FLOWS = "flows/"
_Port = Annotated[StrictInt, Field(ge=0, le=65535)]
_TYPES: dict[type, Any] = {
    bool: StrictBool,
    int: StrictInt,
    str: StrictStr,
    float: StrictFloat,
    tuple: list[_Port],
    frozenset: list[Annotated[StrictInt, Field(ge=0, lt=records.TAKEN_PORTS_BELOW)]],
}


class _Placed(BaseModel, extra="forbid"):
    id: StrictStr
    order: StrictInt = 0
    path: tuple[StrictStr, ...] = ()
    src_port_given: _Port = 0
    steered: tuple[tuple[_Port, _Port], ...] = ()


class _Named(BaseModel, extra="forbid"):
    id: StrictStr
    job: StrictStr
    collective: StrictStr
    header: tuple[StrictStr, StrictStr, Protocol, _Port, _Port]


_OPTIONAL: dict[str, Any] = {
    field.name: (_TYPES[type(field.default)], None)
    for field in fields(Intent)
    if field.default is not MISSING
}
_Intent: Any = create_model("_Intent", __base__=_Named, **_OPTIONAL)
_Flow: Any = create_model("_Flow", __base__=(_Intent, _Placed))


class _Job(BaseModel):
    owner: StrictStr
    intents: list[_Intent]


_FLOW_LIST = TypeAdapter(list[_Flow])
_DEFAULTS = {field.name: field.default for field in fields(Intent) if field.default is not MISSING}


def job(record: Any) -> Any:
    """Return an order for standing intents in today's shape, whichever it has."""
    if "intents" not in record:
        return record
    _Job.model_validate(record)
    return {"owner": record["owner"], "columns": records.of_intents(*_intents(record["intents"]))}


def checked_flows(key: str, record: Any) -> Any:
    if key.startswith(FLOWS + STANDING):
        TypeAdapter(list[_Placed]).validate_python(record)
    else:
        _FLOW_LIST.validate_python(record)
        _intents(record)
    return record


def pages(flows: dict[str, Any]) -> list[Any]:
    """Return checked records of agents' flows as pages with no rows, in their order of arrival."""
    entries = [
        (key.removeprefix(FLOWS), entry) for key, record in flows.items() for entry in record
    ]
    entries.sort(key=lambda each: each[1].get("order", 0))
    runs = groupby(entries, key=lambda each: each[0])
    return [_page(agent, [entry for _, entry in run]) for agent, run in runs]


def _page(agent: str, entries: list[Any]) -> Any:
    paths = [entry.get("path", []) for entry in entries]
    hops = max(map(len, paths)) or 1
    columns: Columns = {
        "id": objects(entry["id"] for entry in entries),
        "row": np.zeros(len(entries), np.int64),
        "agent": objects([agent] * len(entries)),
        "standing": np.full(len(entries), agent.startswith(STANDING)),
        "home": np.arange(len(entries) * hops).reshape(-1, hops),
        "given_port": np.array([entry.get("src_port_given", 0) for entry in entries]),
        "steered": objects(list(map(tuple, entry.get("steered", ()))) for entry in entries),
    }
    port_names = [name for path in paths for name in (*path, *[""] * (hops - len(path)))]
    nic_names: list[str] = []
    if not agent.startswith(STANDING):
        intents, nic_names = _intents(entries)
        columns |= intents
    return records.of_page(columns, slice(None), nic_names, port_names)


def _intents(entries: list[Any]) -> tuple[Columns, list[str]]:
    """With the columns come the names that their NICs' indices stand for."""
    intents, nics = [], dict[str, int]()
    for entry in entries:
        src, dst, *transport = entry["header"]
        header = Header(
            nics.setdefault(src, len(nics)), nics.setdefault(dst, len(nics)), *transport
        )
        stated = {
            name: type(_DEFAULTS[name])(entry[name]) for name in entry.keys() & _DEFAULTS.keys()
        }
        intents.append(Intent(entry["id"], entry["job"], entry["collective"], header, **stated))
    return columns_of(intents), list(nics)
