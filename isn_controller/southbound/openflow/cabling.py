"""The cabling that LLDP shows, beside that of the topology.

Anything on a cable can say anything. So a frame counts only for the port that heard it, and for the
port that it names if nothing else is known of that one. No route or plan depends on any of it.
"""

import logging
import math
from collections import Counter
from typing import NamedTuple

from isn_common.lldp import Advert
from isn_controller.southbound.neighbours import Neighbour, SeenPort, SeenSwitch
from isn_controller.southbound.openflow.adverts import Adverts
from isn_controller.southbound.openflow.directory import Directory
from isn_controller.southbound.openflow.rules import MAX_PORT, Ports
from isn_controller.southbound.openflow.switch import ProgrammedSwitch
from isn_controller.topology.fabric import Fabric

log = logging.getLogger(__name__)

MAX_NEIGHBOURS = 4
_LINES_A_MINUTE = 8

#: A switch's index, and the number of one of its ports.
_Place = tuple[int, int]


class _Heard(NamedTuple):
    neighbour: Neighbour
    until: float


class Cabling:
    def __init__(self, fabric: Fabric, switches: dict[int, ProgrammedSwitch]) -> None:
        """`switches` are by index."""
        self.miswired: dict[int, str] = {}
        self.confirmed: set[int] = set()
        self.unmatched: dict[int, str] = {}
        #: By "switch:port", for those that the topology does not list: the neighbour.
        self.unlisted: dict[str, str] = {}
        self.adverts = Adverts()
        self._fabric, self._switches = fabric, switches
        self._directory = Directory(fabric, switches.values())
        #: By switch and number: the ports that are up, and the link that each stands for.
        self._up: dict[int, dict[int, tuple[str, int | None]]] = {}
        #: By the sender's chassis and port id, the best known first and then the latest.
        self._heard: dict[_Place, dict[tuple[str, str], _Heard]] = {}
        #: The links whose own ports hear the right neighbour, and the places that hear another.
        self._right: dict[_Place, int] = {}
        self._odd: dict[_Place, Neighbour] = {}
        self._changed, self._expire_at = False, math.inf
        #: By port: what the log last said of it, and how many lines it has had this minute.
        self._logged: dict[str, str] = {}
        self._lines, self._minute_ends = Counter[str](), -math.inf

    def take_ports(self, switch: ProgrammedSwitch, ports: Ports) -> None:
        """Forget what was heard by ports that have gone down, or are now other ports."""
        before, index = self._up.get(switch.index, {}), switch.index
        self._up[index] = up = {
            number: (name, switch.link_of(number))
            for number, name in ports.names.items()
            if number <= MAX_PORT and number not in ports.down
        }
        for number, _ in before.items() - up.items():
            self.adverts.stop(index, number)
            self._keep((index, number), {})
        for number, _ in up.items() - before.items():
            self.adverts.start(index, number)

    def hear(self, switch: int, port: int, advert: Advert, now: float) -> None:
        if port not in self._up.get(switch, ()):
            return
        place, key = (switch, port), (advert.chassis, advert.port)
        others = {k: heard for k, heard in self._heard.get(place, {}).items() if k != key}
        if not advert.ttl:
            self._keep(place, others)
            return
        neighbour = self._directory.identify(advert)
        if neighbour.port_known:  # a cable has one far end
            others = {
                k: heard
                for k, heard in others.items()
                if not heard.neighbour.port_known or str(heard.neighbour) == str(neighbour)
            }
        ranked = sorted(
            [(key, _Heard(neighbour, now + advert.ttl)), *others.items()],
            key=lambda item: (not item[1].neighbour.port_known, not item[1].neighbour.node_known),
        )
        self._keep(place, dict(ranked[:MAX_NEIGHBOURS]))
        self._expire_at = min(self._expire_at, now + advert.ttl)
        if neighbour.port_known and (sender := self._directory.by_dpid.get(neighbour.dpid)):
            far = self._best((sender.index, int(advert.port)))
            self.adverts.heard(switch, port, str(far) != self._name(place), now)
        elif neighbour.own_address:
            self.adverts.heard(switch, port, False, now)

    def update(self, now: float) -> None:
        """Bring the verdicts up to date, and log those that are new."""
        if now >= self._expire_at:
            for place, heard in list(self._heard.items()):
                if any(each.until <= now for each in heard.values()):
                    self._keep(place, {k: each for k, each in heard.items() if each.until > now})
            ends = (each.until for heard in self._heard.values() for each in heard.values())
            self._expire_at = max(min(ends, default=math.inf), now + 1)
        if now >= self._minute_ends:
            self._changed |= _LINES_A_MINUTE in self._lines.values()
            self._lines, self._minute_ends = Counter(), now + 60
        if self._changed:
            self._changed = False
            self._judge()
            self._log()

    def seen(self) -> list[SeenSwitch]:
        return [
            SeenSwitch(switch.name, switch.dpid, bool(switch.sync), self._seen_ports(switch))
            for switch in self._switches.values()
        ]

    def _seen_ports(self, switch: ProgrammedSwitch) -> list[SeenPort]:
        ports, found = switch.ports, []
        for number in sorted(n for n in ports.names if n <= MAX_PORT and switch.sync):
            link, heard = switch.link_of(number), self._heard.get((switch.index, number), {})
            found.append(
                SeenPort(
                    str(number) if link is None else self._fabric.ports[link].name,
                    number not in ports.down,
                    ports.speeds_bps.get(number, 0),
                    0 if link is None else self._fabric.topology.links[link // 2].rate_bps,
                    [each.neighbour for each in heard.values()],
                )
            )
        return found

    def _keep(self, place: _Place, heard: dict[tuple[str, str], _Heard]) -> None:
        before, self._heard[place] = self._best(place), heard
        if not heard:
            del self._heard[place]
        if (best := self._best(place)) == before:
            return
        self._changed = True
        self._right.pop(place, None)
        self._odd.pop(place, None)
        if best:
            link = self._link(place)
            if link is not None and best.port_known and str(best) == self._expected(link):
                self._right[place] = link
            else:
                self._odd[place] = best

    def _judge(self) -> None:
        right, named = set(self._right.values()), dict[int, str]()
        self.miswired, self.unmatched, self.unlisted = {}, {}, {}
        for place, neighbour in self._odd.items():
            if (link := self._link(place)) is None:
                self.unlisted[self._name(place)] = str(neighbour)
            elif self._contradicts(neighbour, link):
                self.miswired[link] = str(neighbour)
            else:
                self.unmatched[link] = str(neighbour)
            if (
                neighbour.port_known
                and (far := self._fabric.link_from.get(str(neighbour))) is not None
            ):
                named[far] = self._name(place)
        for link, far_end in named.items():
            if link not in right and link ^ 1 not in right:
                self.miswired.setdefault(link, far_end)
        self.confirmed = {link // 2 for link in right} - {link // 2 for link in self.miswired}

    def _contradicts(self, neighbour: Neighbour, link: int) -> bool:
        if neighbour.node_known:
            return neighbour.port_known or neighbour.node != self._fabric.ports[link ^ 1].node
        return neighbour.dpid is not None and self._fabric.graph.head[link] in self._switches

    def _log(self) -> None:
        """A port that falls silent is not cured, so only its neighbour's word ends a finding."""
        names = self._fabric.port_names
        news = {
            port: f"leads to {far}, and is not in the topology"
            for port, far in self.unlisted.items()
        }
        for link, far in self.miswired.items():
            news[names[link]] = f"is miswired: it leads to {far}, not {self._expected(link)}"
        for port in self._logged.keys() - news.keys():
            if self._fabric.link_from.get(port, -1) // 2 in self.confirmed:
                news[port] = ""
        for port, text in sorted(news.items()):
            if self._logged.get(port) != text and self._lines[port] < _LINES_A_MINUTE:
                self._lines[port] += 1
                if text:
                    log.warning("%s %s", port, text)
                    self._logged[port] = text
                else:
                    log.info(
                        "%s now leads to %s", port, self._expected(self._fabric.link_from[port])
                    )
                    del self._logged[port]

    def _best(self, place: _Place) -> Neighbour | None:
        return next((each.neighbour for each in self._heard.get(place, {}).values()), None)

    def _link(self, place: _Place) -> int | None:
        return self._switches[place[0]].link_of(place[1])

    def _name(self, place: _Place) -> str:
        if (link := self._link(place)) is None:
            return f"{self._switches[place[0]].name}:{place[1]}"
        return self._fabric.port_names[link]

    def _expected(self, link: int) -> str:
        return self._fabric.port_names[link ^ 1]
