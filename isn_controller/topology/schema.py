"""The shape of a topology file, version 1, and plain words for what does not fit it."""

import re
from ipaddress import IPv4Address
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic_core import ErrorDetails

from isn_controller.allocator.graph import MAX_TIERS
from isn_controller.errors import InputError, suggestion
from isn_controller.topology.clos import Clos, GpuCount, Rate, RuleCount
from isn_controller.topology.hashing import HashEntry
from isn_controller.topology.model import Port, Role

VERSION = 1
_NODE = re.compile(r"\w[\w.\-]{0,252}")
_MANAGEMENT = re.compile(r"(\w[\w.\-]{0,252}|\[[0-9a-fA-F:.]{2,45}\])(:(?P<port>[0-9]{1,5}))?")
_PORT = re.compile(r"\w[\w.\-/:]{0,63}")


def node_name(text: str) -> str:
    if not _NODE.fullmatch(text := text.strip()):
        raise InputError(f"{text!r} is not a usable name; use letters, digits, '.', '-' and '_'")
    return text


def port_name(text: str) -> str:
    if not _PORT.fullmatch(text := text.strip()):
        raise InputError(f"{text!r} is not a usable port name; write it like 5, swp51 or e1-1")
    return str(int(text)) if text.isdecimal() else text


def endpoint(text: Any) -> Port:
    if not isinstance(text, str) or ":" not in text:
        raise InputError(f'endpoint {text!r} must be a node and a port, like "leaf1:5"')
    node, _, port = text.partition(":")
    return Port(node.strip(), port_name(port))


def address(text: str) -> str:
    try:
        found = IPv4Address(text.strip().partition("/")[0])
    except ValueError:
        raise InputError(f"{text!r} is not an IPv4 address") from None
    if found.is_multicast or found.is_unspecified or found.is_reserved:
        raise InputError(f"{found} cannot be an interface's address; give a unicast one")
    return str(found)


def management_address(text: str) -> str:
    """A secret in front of the host, as in a URL, is refused and not repeated."""
    found = _MANAGEMENT.fullmatch(text := text.strip())
    if not found or not 0 < int(found["port"] or 1) < 1 << 16:
        raise InputError(
            "a router's management address must be like 10.9.0.11, leaf1.example.net:161 or "
            "[fd00::11]"
        )
    return text


def _dpid(value: Any) -> int:
    text = str(value).strip().lower()
    if re.fullmatch(r"0x[0-9a-f]{1,16}|([0-9a-f]{2}:){7}[0-9a-f]{2}", text):
        return int(text.replace(":", ""), 16)
    if re.fullmatch(r"0[0-9a-f]{15}", text):
        return int(text, 16)  # as ovs-ofctl prints it
    if re.fullmatch(r"[0-9]{1,20}", text) and int(text) < 1 << 64:
        return int(text)
    raise InputError(f"dpid {value!r} must be a 64-bit number, like 101 or 0x65")


def _role(value: Any) -> Any:
    """`Front-end` is `frontend`."""
    return re.sub(r"[-_ ]", "", value.lower()) if isinstance(value, str) else value


Name = Annotated[str, AfterValidator(node_name)]
Address = Annotated[str, AfterValidator(address)]


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")


class SwitchEntry(_Entry):
    name: Name
    dpid: Annotated[int, BeforeValidator(_dpid)] | None = None
    tier: Annotated[int, Field(ge=1, le=MAX_TIERS)] | None = None
    max_rules: RuleCount | None = None
    ip: Address | None = None
    hash: HashEntry | None = None
    management: Annotated[str, AfterValidator(management_address)] | None = None


class NicEntry(_Entry):
    name: Annotated[str, AfterValidator(port_name)]
    ip: Address
    rdma: Annotated[str, AfterValidator(port_name)] | None = None
    role: Annotated[Role, BeforeValidator(_role)] | None = None


class HostEntry(_Entry):
    model_config = ConfigDict(extra="allow")

    name: Name
    nics: Annotated[list[NicEntry], Field(min_length=1, fail_fast=True)]
    gpus: GpuCount | None = None


class LinkEntry(_Entry):
    endpoints: Annotated[
        list[Annotated[Any, AfterValidator(endpoint)]], Field(min_length=2, max_length=2)
    ]
    rate: Rate
    down: bool = False
    ips: Annotated[list[Address], Field(min_length=2, max_length=2)] | None = None


class TopologyFile(_Entry):
    version: int
    name: str | None = None
    clos: Clos | None = None
    # Aliases can repeat one mistake millions of times, so each list stops at its first.
    switches: Annotated[list[SwitchEntry], Field(fail_fast=True)] = []
    hosts: Annotated[list[HostEntry], Field(fail_fast=True)] = []
    links: Annotated[list[LinkEntry], Field(fail_fast=True)] = []


#: By key of the file: the model of each entry in that list.
ENTRIES: dict[str, type[BaseModel]] = {
    "switches": SwitchEntry,
    "hosts": HostEntry,
    "links": LinkEntry,
}


_KEYS = [
    key
    for model in (TopologyFile, Clos, SwitchEntry, HashEntry, NicEntry, HostEntry, LinkEntry)
    for key in model.model_fields
]


def explain(error: ErrorDetails) -> str:
    """Return the cause of one validation error."""
    key = next((part for part in reversed(error["loc"]) if isinstance(part, str)), "the file")
    match error["type"]:
        case "value_error":
            return str(error["ctx"]["error"])
        case "missing":
            return f"{key} is missing"
        case "extra_forbidden":
            return f"unknown key {key!r}{suggestion(key, (k for k in _KEYS if k != key))}"
        case "model_type":
            return f"{key} needs keys and values here, not {error['input']!r:.60}"
        case "too_short" | "too_long" if key in ("endpoints", "ips"):
            return f"a link has two {key}, not {len(error['input'])}"
        case _:
            return f"{key}: {error['msg'].replace('Input ', '')}, not {error['input']!r:.60}"
