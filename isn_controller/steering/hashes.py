"""What is known of one switch's hash, and how far it can be trusted."""

import logging
import math
from collections import OrderedDict, deque
from collections.abc import Callable
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from isn_controller.allocator.crc import Crc
from isn_controller.allocator.ports import hash_ports
from isn_controller.steering.hops import Hop, Hops, ProbeKey
from isn_controller.topology.headers import Header

log = logging.getLogger(__name__)

#: Agreeing answers that it takes: repeats, which a coin passes once in 4,096 tries; and for a
#: declared CRC, both answers and pairs of NICs.
_REPEATS, _CRC_AGREEMENTS = 12, 24
_MAX_ANSWERS = 4096
#: A hash that is not repeatable, or changes this often in the time, is left alone for the time.
_MAX_CHANGES, _SHUN_SECONDS = 5, 60.0


class News(Enum):
    NONE = auto()
    #: Ports can be computed from now on.
    CRC_TRUSTED = auto()
    #: What was known is wrong.
    CHANGED = auto()


class SwitchHash:
    def __init__(self, switch: int, declared: Crc | None, hops: Hops) -> None:
        self._name, self._declared, self._hops = hops.name(switch), declared, hops
        self._answers: OrderedDict[ProbeKey, int] = OrderedDict()
        self._crc, self._warned = declared, False
        self._repeats = self._repeats_asked = self._crc_agreements = 0
        #: A CRC with a field wrong can be right for all ports of one pair of NICs, by chance.
        self._agreeing_pairs: set[tuple[int, int]] = set()
        self._changed_at: deque[float] = deque(maxlen=_MAX_CHANGES)
        self._contradicted = False
        self._shunned_until = -math.inf

    @property
    def computed(self) -> bool:
        return self._crc is not None and self._crc_agreements >= _CRC_AGREEMENTS

    @property
    def changed_at(self) -> float:
        """When answers last contradicted what was known."""
        return self._changed_at[-1] if self._changed_at else -math.inf

    def is_sure(self, header: Header) -> bool:
        """Tell whether what is `known` of this header's pair needs no further probe."""
        if not self.computed:
            return self._repeats >= _REPEATS
        return len(self._agreeing_pairs) >= _CRC_AGREEMENTS or header[:2] in self._agreeing_pairs

    def take_repeat(self) -> bool:
        """Tell whether to ask a probe again, to see that the answer is the same."""
        self._repeats_asked += 1
        return self._repeats_asked <= _REPEATS and not self.computed

    def why_unusable(self, now: float) -> str:
        if now >= self._shunned_until:
            return ""
        return f"the hash of {self._name} is not repeatable: one header left by different links"

    def known(self, key: ProbeKey) -> int | None:
        return self._predicted(key) if self.computed else self._answers.get(key)

    def sift(self, hop: Hop, header: Header, ports: NDArray[np.integer]) -> NDArray[np.integer]:
        """Return the ports that the trusted CRC sends over the hop's link."""
        assert self._crc
        fields = self._hops.fields(hop.key(header, 0).header)
        hashes = hash_ports(self._crc, fields, "dst_port" if hop.backward else "src_port", ports)
        wanted: NDArray[np.bool_] = hashes % len(hop.among) == hop.among.index(hop.link)
        return ports[wanted]

    def learn(self, key: ProbeKey, link: int, now: float) -> News:
        expected = self.known(key)
        if expected is not None and expected != link:
            self._take_change(now)
            return News.CHANGED
        if self._crc and self._predicted(key) != link:
            self._distrust_crc()
        elif len(self._agreeing_pairs) < _CRC_AGREEMENTS:
            self._agreeing_pairs.add(key.header[:2])
        if expected is not None:
            self._repeats += 1
            return News.NONE
        self._answers[key] = link
        if len(self._answers) > _MAX_ANSWERS:
            self._answers.popitem(last=False)
        self._crc_agreements += 1
        return News.CRC_TRUSTED if self.computed else News.NONE

    def forget(self) -> None:
        self._answers.clear()
        self._agreeing_pairs.clear()
        self._crc = self._declared
        self._repeats = self._repeats_asked = self._crc_agreements = 0
        self._contradicted = False

    def members_changed(self, is_outdated: Callable[[ProbeKey], bool]) -> None:
        for key in list(filter(is_outdated, self._answers)):
            del self._answers[key]
        if self._declared and not self._crc:  # it may have been judged by the wrong members
            self.forget()

    def _take_change(self, now: float) -> None:
        """Once may be a change of members. Again before it has proved steady, it is no hash."""
        self._changed_at.append(now)
        restless = (
            len(self._changed_at) == _MAX_CHANGES and now - self._changed_at[0] < _SHUN_SECONDS
        )
        if restless or (self._contradicted and self._repeats < _REPEATS and not self.computed):
            self._shunned_until = now + _SHUN_SECONDS
        unproved = self._crc is None or len(self._agreeing_pairs) < _CRC_AGREEMENTS
        self.forget()
        self._contradicted = True
        if self._crc and unproved:
            self._distrust_crc()

    def _distrust_crc(self) -> None:
        if not self._warned:
            log.warning("probes disagree with the declared hash of %s; not using it", self._name)
        self._crc, self._warned = None, True

    def _predicted(self, key: ProbeKey) -> int:
        assert self._crc
        members = self._hops.members(key)
        return members[self._crc.of_header(self._hops.fields(key.header)) % len(members)]
