"""What the columns of a cabling table mean, by the words in their titles."""

import re
from collections import defaultdict
from typing import NamedTuple

from isn_tools.importers.facts import Kind
from isn_tools.tables import column_name

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("server", "gpu"), "host"),
    **dict.fromkeys(("switch", "leaf", "spine", "tor"), "switch"),
}
_SIDES = {
    *("a", "b", "z", "1", "2", "src", "dst", "source", "dest", "destination", "target", "from"),
    *("to", "start", "end", "local", "remote", "peer", "neighbor", "neighbour", "near", "far"),
    *("left", "right", "host", *_KINDS),
}
#: By field. Where a title has words of several, the first counts.
_WORDS = {
    "ip": {"ip", "ipv4", "address", "addr"},
    "type": {"type"},
    "port": {"port", "interface", "intf", "iface", "if", "ifname", "nic", "hca"},
    "device": {"device", "dev", "node", "hostname", "system", "parent", "host", *_KINDS},
    # NetBox calls a port `side_a_name` or `Termination A`.
    "perhaps port": {"name", "termination"},
    "perhaps device": {"side", "endpoint", *_SIDES},
}
_KNOWN = {"id", "number", "no"}.union(*_WORDS.values())
_RATE = re.compile(r"(link_|port_|cable_)?(rate|speed|band_?width|bw)(\W|_|$)|[gm]bps$")
_STATUS = re.compile(r"(link_|cable_|connection_)?(status|state|reachable)")
_ROLE = re.compile(r"(nic_|link_|cable_)?(role|network|purpose|fabric|usage|function)")


class End(NamedTuple):
    """The columns of one end. Without one for the port, a cell is like `leaf1:swp1`."""

    device: int
    port: int | None
    type: int | None
    ip: int | None
    kind: Kind | None


class Columns(NamedTuple):
    ends: list[End]
    rate: int | None
    status: int | None
    role: int | None
    cable_type: int | None


def find_columns(header: list[str]) -> Columns | None:
    titles = [column_name(title) for title in header]
    sides = []
    fields = defaultdict(list)
    for column, title in enumerate(titles):
        words = set(re.findall(r"ipv4|[^\W\d_]+|\d+", title))
        sides.append(words & _SIDES)
        if words <= _KNOWN and ("id" not in words or words & _WORDS["port"]):
            field = next((field for field, own in _WORDS.items() if own & words), "")
            if field != "perhaps port" or sides[-1]:
                fields[field].append(column)
    choices = (fields[field] for field in ("device", "perhaps device", "perhaps port"))
    devices = next((columns for columns in choices if len(columns) == 2), None)
    if not devices:
        return None
    ports = fields["port"] or fields["perhaps port"]
    if ports != devices and len(ports) not in (0, 2):
        return None

    def by_end(columns: list[int]) -> list[int | None]:
        """Columns go with the device that they share more words with, and else in order."""
        if not columns or columns == devices or len(columns) > 2:
            return [None, None]
        a, b = (sides[device] for device in devices)
        first = sides[columns[0]]
        last = sides[columns[-1]]
        if len(columns) == 2:
            crossed = len(first & b) + len(last & a) > len(first & a) + len(last & b)
            return [*reversed(columns)] if crossed else [*columns]
        return [None if first & other - own else columns[0] for own, other in ((a, b), (b, a))]

    def titled(pattern: re.Pattern[str]) -> int | None:
        return next((i for i, title in enumerate(titles) if pattern.match(title)), None)

    types = by_end([column for column in fields["type"] if sides[column]])
    kinds = [next((_KINDS[w] for w in sorted(sides[d]) if w in _KINDS), None) for d in devices]
    ends = list(map(End, devices, by_end(ports), types, by_end(fields["ip"]), kinds))
    cable_type = titles.index("type") if "type" in titles else None
    return Columns(ends, titled(_RATE), titled(_STATUS), titled(_ROLE), cable_type)
