"""The shape of each stored record, so that damage is found before any of it is put in force."""

from dataclasses import MISSING, fields
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    TypeAdapter,
    ValidationError,
    create_model,
)

from isn_controller.flows.intents import Intent, Protocol
from isn_controller.flows.table import STANDING
from isn_controller.routing.health import Cause
from isn_controller.state import records

_Port = Annotated[StrictInt, Field(ge=0, le=65535)]
_TYPES: dict[type, Any] = {
    bool: StrictBool,
    int: StrictInt,
    float: StrictFloat,
    tuple: list[_Port],
    frozenset: list[_Port],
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


_NAMES = TypeAdapter(list[StrictStr])
#: By the start of the key. The first that matches counts.
_SHAPES: dict[str, TypeAdapter[Any]] = {
    records.JOB: TypeAdapter(_Job),
    records.DRAINED: _NAMES,
    records.DISABLED: _NAMES,
    records.RELEASED: _NAMES,
    records.FLOWS + STANDING: TypeAdapter(list[_Placed]),
    records.FLOWS: TypeAdapter(list[_Flow]),
    records.LINKS: TypeAdapter(list[tuple[StrictStr, StrictStr, Cause]]),
}


def fault_in(key: str, record: Any) -> str:
    """Return what is wrong with a record's shape, or nothing."""
    shape = next((shape for start, shape in _SHAPES.items() if key.startswith(start)), None)
    try:
        if shape:
            shape.validate_python(record)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "as a whole"
        return f"{place:.100}: {first['msg']}"
    return ""
