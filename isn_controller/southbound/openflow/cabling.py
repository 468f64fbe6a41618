"""The LLDP frames that programmed switches hear, until they lapse."""

import math
import re
from typing import NamedTuple

from isn_common.lldp import Advert
from isn_controller.southbound.directory import Directory
from isn_controller.southbound.neighbours import (
    MAX_NEIGHBOURS,
    Neighbour,
    SeenPort,
    SeenSwitch,
    as_spelled,
)
from isn_controller.southbound.openflow.adverts import Adverts
from isn_controller.southbound.openflow.rules import MAX_PORT, Ports
from isn_controller.southbound.openflow.switch import ProgrammedSwitch
from isn_controller.southbound.verdicts import Place, Verdicts
from isn_controller.topology.fabric import Fabric

_NUMBER = re.compile(r"[0-9]{1,10}")


class _Heard(NamedTuple):
    neighbour: Neighbour
    until: float


class Cabling(Verdicts):
    def __init__(self, fabric: Fabric, switches: dict[int, ProgrammedSwitch]) -> None:
        """`switches` are by index."""
        super().__init__(fabric)
        self.adverts = Adverts()
        self._switches = switches
        self._by_dpid: dict[int | None, ProgrammedSwitch] = {s.dpid: s for s in switches.values()}
        self._directory = Directory(fabric)
        #: By switch and number: the ports that are up, and the link that each stands for.
        self._up: dict[int, dict[int, tuple[str, int | None]]] = {}
        #: By the sender's chassis and port id, the best known first and then the latest.
        self._heard: dict[Place, dict[tuple[str, str], _Heard]] = {}
        self._expire_at = math.inf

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
        neighbour = self._identify(advert)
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
        if neighbour.port_known and (sender := self._by_dpid.get(neighbour.dpid)):
            far = self._best((sender.index, int(advert.port)))
            self.adverts.heard(switch, port, str(far) != self._name(place), now)
        elif neighbour.own_address:
            self.adverts.heard(switch, port, False, now)

    def update(self, now: float) -> None:
        if now >= self._expire_at:
            for place, heard in list(self._heard.items()):
                if any(each.until <= now for each in heard.values()):
                    self._keep(place, {k: each for k, each in heard.items() if each.until > now})
            ends = (each.until for heard in self._heard.values() for each in heard.values())
            self._expire_at = max(min(ends, default=math.inf), now + 1)
        super().update(now)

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

    def _keep(self, place: Place, heard: dict[tuple[str, str], _Heard]) -> None:
        self._heard[place] = heard
        if not heard:
            del self._heard[place]
        self.hear_from(place, self._name(place), self._link(place), self._best(place))

    def _identify(self, advert: Advert) -> Neighbour:
        """One of ISN's own switches is known by its dpid."""
        spelled = as_spelled(advert)
        if not (switch := self._by_dpid.get(spelled.dpid)):
            return self._directory.identify(advert)
        known = spelled._replace(node=switch.name, node_known=True)
        if not _NUMBER.fullmatch(advert.port) or not switch.sync:
            return known
        link = switch.link_of(int(advert.port))
        port = advert.port if link is None else self._fabric.ports[link].name
        return known._replace(port=port, port_known=True)

    def _best(self, place: Place) -> Neighbour | None:
        return next((each.neighbour for each in self._heard.get(place, {}).values()), None)

    def _link(self, place: Place) -> int | None:
        return self._switches[place[0]].link_of(place[1])

    def _name(self, place: Place) -> str:
        if (link := self._link(place)) is None:
            return f"{self._switches[place[0]].name}:{place[1]}"
        return self._fabric.port_names[link]
