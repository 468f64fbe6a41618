"""What the imported files say, under one name for each node. Every reader adds to it."""

import json
import re
import unicodedata
from collections import defaultdict
from functools import lru_cache
from ipaddress import IPv4Interface
from pathlib import Path
from typing import Any, Literal, NamedTuple

from isn_controller.errors import InputError, some
from isn_controller.topology import schema
from isn_controller.topology.clos import MAX_LINKS
from isn_controller.topology.model import Port, Role
from isn_tools.importers.cabling import Cable
from isn_tools.importers.names import usable_node_name, usable_port_name

Kind = Literal["host", "switch"]

_DOMAIN = re.compile(r"\.[a-z].*")
_FILE_WORDS = (
    "lldp(ctl|cli|d|show)?|sonic|show|table|neighbou?rs?|config_db|ip|addr(ess(es)?)?|json0?|txt"
    "|out|log"
)
_ONLY_FILE_WORDS = re.compile(rf"(?i)(({_FILE_WORDS}|ipaddr|a|j)([-_. ]|$))+")
_AROUND_NAME = re.compile(
    r"(?i)^(lldp(ctl)?|config_db|ip[-_]?addr(ess)?|ip(?=[-_.][a-z]))[-_.]"
    rf"|([-_.]({_FILE_WORDS}))+$"
)


class Source(NamedTuple):
    """A file, or one node's part of it."""

    path: Path
    text: str
    #: The node that it is of, if the user or the file's lines say so.
    node: str = ""

    def error(self, line: int, cause: object) -> InputError:
        return InputError(f"{self.path}:{line}: {cause!s:.400}")

    def json(self) -> Any:
        try:
            return json.loads(self.text)
        except json.JSONDecodeError as error:
            raise self.error(error.lineno, f"not valid JSON: {error.msg}") from None
        except (RecursionError, ValueError):
            raise self.error(1, "its JSON is nested too deeply, or has a vast number") from None


class Facts:
    def __init__(self) -> None:
        self.cables: list[Cable] = []
        #: Cables as the node at their end `a` knows them. It may know `b` by another name.
        self.heard: list[Cable] = []
        self.kinds: dict[str, Kind] = {}
        #: Nodes that say by LLDP that they forward, as a host with containers does too.
        self.forwarding: set[str] = set()
        #: Switches that are not routers, and so may get a dpid.
        self.bridges: set[str] = set()
        self.ignored: set[str] = set()
        self.gpus: dict[str, int] = {}
        self.loopbacks: dict[str, str] = {}
        self.management: dict[str, str] = {}
        #: A port under another of its names, and that port.
        self.aliases: dict[Port, Port] = {}
        self.macs: dict[str, Port] = {}
        #: A bond or port channel, and its ports.
        self.members: dict[Port, list[Port]] = defaultdict(list)
        self.addresses: dict[Port, IPv4Interface] = {}
        self.rates_bps: dict[Port, float] = {}
        self.roles: dict[Port, Role] = {}
        self.down: set[Port] = set()
        self._findings: dict[str, dict[str, None]] = defaultdict(dict)
        self._nodes: dict[str, str] = {}
        self._by_fold: dict[str, str] = {}
        #: By name without a domain: the nodes of earlier files, and of this one.
        self._earlier: dict[str, list[str]] = defaultdict(list)
        self._recent: list[str] = []

    def note(self, what: str, example: object = "") -> None:
        self._findings[what][str(example)] = None

    def notes(self) -> list[str]:
        return [
            f"{what}: {some(list(examples))}" if any(examples) else what
            for what, examples in self._findings.items()
        ]

    def next_file(self) -> None:
        for node in self._recent:
            self._earlier[_DOMAIN.sub("", node.casefold())].append(node)
        self._recent.clear()

    def node(self, text: str) -> str:
        """Letter case is passed over, and so is a domain that only one of two files gives."""
        if known := self._nodes.get(text):
            return known
        name = usable_node_name(_joined(text))
        if name != text.strip():
            self.note("renamed, to fit a topology file", f"{text!r:.60} to {name}")
        fold = name.casefold()
        if fold not in self._by_fold:
            short = _DOMAIN.sub("", fold)
            alike = self._earlier.get(short, [])
            if len(alike) == 1 and short in (fold, alike[0].casefold()):
                name = alike[0]
            else:
                self._recent.append(name)
            self._by_fold[fold] = name
        self._nodes[text] = self._by_fold[fold]
        return self._nodes[text]

    def port(self, node: str, name: str) -> Port:
        return Port(self.node(node), _port_name(name))

    def owner(self, source: Source) -> str:
        """Return the node of a file that does not name it: the file's name, or its folder's."""
        if source.node:
            return self.node(source.node)
        name = source.path.name[:255]
        if _ONLY_FILE_WORDS.fullmatch(name):
            name = source.path.absolute().parent.name
        elif source.path.stem.casefold() in self._by_fold:
            name = source.path.stem
        else:
            name = _AROUND_NAME.sub("", name)
        node = self.node(name)
        self.note("named after their files or folders (NODE=FILE)", node)
        return node

    def add(self, cable: Cable, heard: bool = False) -> None:
        cables = self.heard if heard else self.cables
        if len(cables) == MAX_LINKS:
            raise InputError(f"more than {MAX_LINKS:,} links, which is the limit")
        cables.append(cable)

    def set_address(self, port: Port, text: str) -> None:
        """Keep a port's first IPv4 address."""
        if ":" in text or port in self.addresses:
            return
        schema.address(text)
        try:
            self.addresses[port] = IPv4Interface(text.strip())
        except ValueError:
            raise InputError(f"{text!r:.60} is not an address like 10.0.0.1/31") from None


def _joined(text: str) -> str:
    """`Gig-E 1` is `Gig-E_1`, in any alphabet."""
    return "_".join(unicodedata.normalize("NFC", text).split())


@lru_cache(1 << 12)
def _port_name(text: str) -> str:
    return usable_port_name(_joined(text))


def under(value: Any, *keys: Any) -> dict[str, Any]:
    """Return the mapping at these keys of a JSON or YAML document, or an empty one."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) and isinstance(key, str) else None
    return value if isinstance(value, dict) else {}


def listed(value: Any) -> list[Any]:
    """Return a list, where a document may give one value or none in its place."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
