"""The cabling that ports have heard of, beside that of the topology.

Anything on a cable can say anything. So a neighbour counts only for the port that heard it, and for
the port that it names if nothing else is known of that one. No route or plan depends on any of it.
"""

import logging
import math
from collections import Counter
from typing import NamedTuple

from isn_controller.southbound.neighbours import Neighbour
from isn_controller.topology.fabric import Fabric

log = logging.getLogger(__name__)

_LINES_A_MINUTE = 8
#: Judging reads every port, so a large fabric is judged less often.
_SECONDS_A_PORT = 2e-5

#: A switch's index, and the number of one of its ports.
Place = tuple[int, int]


class _Oddity(NamedTuple):
    port: str
    link: int | None
    neighbour: Neighbour


class Verdicts:
    def __init__(self, fabric: Fabric) -> None:
        self.miswired: dict[int, str] = {}
        self.confirmed: set[int] = set()
        self.unmatched: dict[int, str] = {}
        #: By "switch:port", for those that the topology does not list: the neighbour.
        self.unlisted: dict[str, str] = {}
        self._fabric = fabric
        #: The links whose own ports hear the right neighbour, and the places that hear another.
        self._right: dict[Place, int] = {}
        self._odd: dict[Place, _Oddity] = {}
        self._changed = False
        self._judged_at = -math.inf
        #: By port: what the log last said of it, and how many lines it has had this minute.
        self._logged: dict[str, str] = {}
        self._lines = Counter[str]()
        self._minute_ends = -math.inf

    def hear_from(
        self, place: Place, port: str, link: int | None, neighbour: Neighbour | None
    ) -> None:
        """Take the one neighbour that counts for a port, which stands for a link or for none."""
        before = self._right.pop(place, None), self._odd.pop(place, None)
        if neighbour:
            if link is not None and neighbour.port_known and str(neighbour) == self._expected(link):
                self._right[place] = link
            else:
                self._odd[place] = _Oddity(port, link, neighbour)
        self._changed |= before != (self._right.get(place), self._odd.get(place))

    def update(self, now: float) -> None:
        """Bring the verdicts up to date, and log those that are new."""
        if now >= self._minute_ends:
            self._changed |= _LINES_A_MINUTE in self._lines.values()
            self._lines = Counter()
            self._minute_ends = now + 60
        if self._changed and now >= self._judged_at + _SECONDS_A_PORT * len(self._right):
            self._changed = False
            self._judged_at = now
            self._judge()
            self._log()

    def _judge(self) -> None:
        right = set(self._right.values())
        named: dict[int, str] = {}
        self.miswired = {}
        self.unmatched = {}
        self.unlisted = {}
        for port, link, neighbour in self._odd.values():
            if link is None:
                self.unlisted[port] = str(neighbour)
            elif self._contradicts(neighbour, link):
                self.miswired[link] = str(neighbour)
            else:
                self.unmatched[link] = str(neighbour)
            far = self._fabric.link_from.get(str(neighbour))
            if neighbour.port_known and far is not None:
                named[far] = port
        for link, far_end in named.items():
            if link not in right and link ^ 1 not in right:
                self.miswired.setdefault(link, far_end)
        self.confirmed = {link // 2 for link in right} - {link // 2 for link in self.miswired}

    def _contradicts(self, neighbour: Neighbour, link: int) -> bool:
        if neighbour.node_known:
            return neighbour.port_known or neighbour.node != self._fabric.ports[link ^ 1].node
        far = self._fabric.graph.head[link]
        is_programmed = far >= 0 and self._fabric.topology.switches[far].dpid is not None
        return neighbour.dpid is not None and bool(is_programmed)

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

    def _expected(self, link: int) -> str:
        return self._fabric.port_names[link ^ 1]
