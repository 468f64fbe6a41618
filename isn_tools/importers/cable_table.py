"""Tables with a cable in each row: NetBox's exports, SONiC's links, and people's spreadsheets."""

import re
from collections import defaultdict
from functools import lru_cache

from isn_controller.errors import InputError
from isn_controller.topology.model import Port
from isn_controller.topology.roles import role_in_name
from isn_controller.topology.units import parse_rate
from isn_tools.importers.cabling import Cable
from isn_tools.importers.columns import Columns, End, find_columns
from isn_tools.importers.facts import Facts, Source
from isn_tools.tables import Table, column_name, find_table, read_lines

_EMPTY = frozenset(("", "-", "—", "–", "n/a", "N/A", "None", "NULL", "TBD"))
_NOT_DATA = re.compile(r"power|console|circuit", re.IGNORECASE)
_PANEL_PORT = re.compile(r"(front|rear) ?port", re.IGNORECASE)
_PANEL = re.compile(r"patch|panel|(?<![a-z])(pp|odf)(?![a-z])", re.IGNORECASE)
_DOWN = re.compile(
    r"decom|down|disconn|disabled|\bfault|fail|offline|inactive|unplugged|not[ _-]?(conn|pres)"
    r"|^(false|no)$",
    re.IGNORECASE,
)
_UP = re.compile(r"connected|up|active|ok|installed|online|live|enabled|true|yes|planned|", re.I)
#: NetBox's name for a cable with no label, and a spreadsheet's errors.
_NO_REMARK = re.compile(r"#(\d+|N/A|[A-Z/0]+[!?])")
_GPU_ROLE = re.compile(r"gpu|compute|back[- ]?end", re.IGNORECASE)
_USUAL_GBPS = (10, 25, 40, 50, 100, 200, 400, 800, 1600)
_NO_DEVICES = (
    "a cable's end needs a device and a port; from NetBox, export All Data or add the columns "
    "Device A and Device B"
)


def find(source: Source) -> Table | None:
    def is_header(cells: list[str]) -> bool:
        return bool(find_columns(cells)) or "termination_a_id" in cells

    return find_table(source.path, read_lines(source.path, source.text), is_header)


def read(source: Source, facts: Facts) -> None:
    table = find(source)
    if not table:
        raise source.error(1, "no header with columns like device_a, port_a, device_b and port_b")
    columns = find_columns(table.header)
    if not columns:
        raise table.error(table.header_line, _NO_DEVICES)
    reader = _Rows(table, columns, facts)
    for line, cells in table.rows(skip=reader.is_remark):
        try:
            reader.read(line, cells)
        except InputError as error:
            raise table.error(line, error) from None
    for cable in _through_panels(reader.cables, reader.panels, facts):
        facts.add(cable)


class _Rows:
    def __init__(self, table: Table, columns: Columns, facts: Facts) -> None:
        self.cables: list[Cable] = []
        self.panels: set[str] = set()
        self._source = str(table.path)
        self._columns = columns
        self._facts = facts
        titles = [column_name(title) for title in table.header]
        unit = re.search(r"([gm])b(ps|it|/s)", _cell(titles, columns.rate))
        self._unit = f"{unit[1]}bps" if unit else ""
        if "start_device" in titles and "band_width" in titles:  # SONiC's
            self._unit = "Mbps"

    def is_remark(self, cells: list[str]) -> bool:
        if not cells[0].startswith("#"):
            return False
        devices = [end.device for end in self._columns.ends]
        if 0 not in devices and _NO_REMARK.fullmatch(cells[0]):
            return False
        if max(devices) < len(cells) and all(cells[column] for column in devices):
            self._facts.note(f"left out of {self._source}, as they begin with #", cells[0][:40])
        return True

    def read(self, line: int, cells: list[str]) -> None:
        columns = self._columns
        facts = self._facts
        types = [_cell(cells, end.type) for end in columns.ends]
        if _NOT_DATA.search(" ".join([*types, _cell(cells, columns.cable_type)])):
            facts.note("power, console and circuit cables were left out")
            return
        a, b = (self._ports(cells, end) for end in columns.ends)
        if not a or not b:
            facts.note(f"left out of {self._source}, as they lack an end", f"line {line}")
            return
        if len(a) != len(b):
            a, b = _broken_out(a, len(b)), _broken_out(b, len(a))
            facts.note("taken as breakout cables, with numbered lanes", f"line {line}")
        rate_bps = self._rate_bps(_cell(cells, columns.rate))
        status = _cell(cells, columns.status)
        down = bool(_DOWN.search(status))
        if not down and not _UP.fullmatch(status):
            facts.note("cables were taken to be up whose status is", f"{status!r:.40}")
        planned = status.lower().startswith("planned")
        for near, far in zip(a, b, strict=True):
            self.cables.append(Cable(near, far, self._source, line, rate_bps, down, planned))
        purpose = _cell(cells, columns.role)
        role = "gpu" if _GPU_ROLE.fullmatch(purpose) else role_in_name(purpose)
        for ports, end, port_type in zip((a, b), columns.ends, types, strict=True):
            if _PANEL_PORT.search(port_type) or (not port_type and _is_panel(ports[0].node)):
                self.panels.add(ports[0].node)
            if address := _cell(cells, end.ip):
                facts.set_address(ports[0], address)
            if role:
                facts.roles |= dict.fromkeys(ports, role)
            if end.kind == "switch":
                facts.kinds[ports[0].node] = "switch"
            elif end.kind:
                facts.kinds.setdefault(ports[0].node, end.kind)

    def _ports(self, cells: list[str], end: End) -> list[Port]:
        """NetBox lists the ends of a breakout cable in one cell."""
        device = _cell(cells, end.device)
        port = _cell(cells, end.port)
        if not device and not port:
            return []
        if end.port is None:
            device, _, port = device.partition(":")
            if not port:
                raise InputError(f"{_NO_DEVICES}, or write it like leaf1:swp1")
        if not device or not port:
            lacking = "port" if device else "device"
            raise InputError(f"{device or port!r:.60} has no {lacking}; fill in every cell")
        devices = device.split(",")
        ports = port.split(",")
        if len(devices) == 1:
            devices *= len(ports)
        if len(devices) != len(ports):
            raise InputError(f"cannot tell which of {device!r:.60} has which port; split the row")
        return list(map(self._facts.port, devices, ports))

    def _rate_bps(self, text: str) -> float | None:
        if not text:
            return None
        if not re.fullmatch(r"[0-9]{1,15}(\.[0-9]{1,2}|(\.[0-9]+)?[eE]\+?[0-9]{1,2})?", text):
            return _parse_rate(text)
        unit = self._unit
        if not unit and float(text) in _USUAL_GBPS:
            unit = "Gbps"
        elif not unit and float(text) / 1000 in (1, *_USUAL_GBPS):
            unit = "Mbps"
        if unit != self._unit:
            self._facts.note("rates with no unit were taken as", f"{text}{unit}")
        return _parse_rate(text + unit)


def _cell(cells: list[str], column: int | None) -> str:
    return "" if column is None or cells[column] in _EMPTY else cells[column]


@lru_cache(1 << 16)
def _is_panel(name: str) -> bool:
    return bool(_PANEL.search(name))


@lru_cache(256)
def _parse_rate(text: str) -> float:
    """`400GBASE-DR4` names its rate."""
    return parse_rate(re.sub(r"(?i)(?<=G)base.*", "", text))


def _broken_out(ports: list[Port], lanes: int) -> list[Port]:
    if len(ports) >= lanes:
        return ports
    if len(ports) > 1:
        raise InputError(f"cannot pair {len(ports)} ports with {lanes}; split the row")
    return [Port(ports[0].node, f"{ports[0].name}/{lane + 1}") for lane in range(lanes)]


def _through_panels(cables: list[Cable], panels: set[str], facts: Facts) -> list[Cable]:
    """Join the cables that meet at a patch panel: at its front and rear ports of one number."""

    def position(port: Port) -> tuple[str, tuple[int, ...]]:
        return port.node, tuple(map(int, re.findall(r"\d+", port.name)))

    meeting = defaultdict(list)
    for cable in cables:
        for port, far in ((cable.a, cable.b), (cable.b, cable.a)):
            if port.node in panels:
                meeting[position(port)].append((cable, far))
    joined = []
    for cable in cables:
        if cable.a.node not in panels and cable.b.node not in panels:
            joined.append(cable)
            continue
        start, end = (cable.b, cable.a) if cable.a.node in panels else (cable.a, cable.b)
        if start.node in panels:
            continue
        path = [cable]
        while end.node in panels and len(pair := meeting[position(end)]) == 2:
            onward, end = pair[1] if pair[0][0] is path[-1] else pair[0]
            path.append(onward)
        if end.node in panels:
            cure = "NetBox's export of interface connections follows them"
            facts.note(f"left out, as they end at a patch panel ({cure})", start)
            continue
        facts.note("a patch panel's front and rear ports of one number were taken as joined")
        rate_bps = min(filter(None, (each.rate_bps for each in path)), default=None)
        down = any(each.down for each in path)
        planned = any(each.planned for each in path)
        joined.append(cable._replace(a=start, b=end, rate_bps=rate_bps, down=down, planned=planned))
    return joined
