"""When each port of a programmed switch sends LLDP."""

import math

from isn_common.lldp import Advert
from isn_controller.southbound.neighbours import switch_advert
from isn_controller.southbound.openflow.switch import ProgrammedSwitch

#: A large fabric's ports speak less often, to stay within the first. The second bounds bursts.
_STEADY_PER_SECOND, MOST_PER_SECOND = 200, 1000
_INTERVAL_SECONDS, _MISSES = 5.0, 4
#: A port that has just come up tries again after these, until it hears a neighbour.
_RETRY_SECONDS = (0.5, 1.0)


class Adverts:
    def __init__(self) -> None:
        #: By switch and port: when it next speaks, and how often it has in a row with no answer.
        self._turns: dict[int, dict[int, tuple[float, int]]] = {}
        self._look_at: dict[int, float] = {}
        self._ports = 0

    def start(self, switch: int, port: int) -> None:
        turns = self._turns.setdefault(switch, {})
        self._ports += port not in turns
        turns[port], self._look_at[switch] = (-math.inf, 0), -math.inf

    def stop(self, switch: int, port: int) -> None:
        self._ports -= self._turns.get(switch, {}).pop(port, None) is not None

    def heard(self, switch: int, port: int, answer: bool, now: float) -> None:
        """A port has heard a neighbour. With `answer`, that one has yet to hear the port."""
        at, tries = self._turns[switch][port]
        if answer:
            at = min(at, now + _RETRY_SECONDS[0] / 2)
            self._look_at[switch] = min(self._look_at[switch], at)
        elif 0 < tries <= len(_RETRY_SECONDS):
            at = now + self._interval
        self._turns[switch][port] = at, len(_RETRY_SECONDS) + 1

    def due(self, switch: ProgrammedSwitch, most: int, now: float) -> list[Advert]:
        if now < self._look_at.get(switch.index, math.inf) or not most or not switch.hears_lldp:
            return []
        turns, interval = self._turns[switch.index], self._interval
        ports = [port for port, (at, _) in turns.items() if at <= now]
        ports = sorted(ports, key=turns.__getitem__)[:most]
        for port in ports:
            tries = turns[port][1]
            wait = _RETRY_SECONDS[tries] if tries < len(_RETRY_SECONDS) else interval
            turns[port] = now + wait, tries + 1
        self._look_at[switch.index] = min((at for at, _ in turns.values()), default=math.inf)
        ttl, names = min(math.ceil(_MISSES * interval), 0xFFFF), switch.ports.names
        return [switch_advert(switch.dpid, switch.name, port, names[port], ttl) for port in ports]

    @property
    def _interval(self) -> float:
        return max(_INTERVAL_SECONDS, self._ports / _STEADY_PER_SECOND)
