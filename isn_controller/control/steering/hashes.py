"""What is known of one switch's hash, and how far it can be trusted."""

import logging
import math
from collections import OrderedDict
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from isn_controller.allocator.crc import Crc
from isn_controller.allocator.ports import hash_ports
from isn_controller.control.intents import Header
from isn_controller.control.steering.hops import Hop, Hops, Question

log = logging.getLogger(__name__)

#: Agreeing answers that it takes. A coin would pass once in 4,096 and once in 16 million tries.
_REPEATS, _CRC_AGREEMENTS = 12, 24
_MAX_ANSWERS = 4096
#: A hash that is not repeatable is left alone for this long.
_SHUN_SECONDS = 60.0


class News(Enum):
    NONE = auto()
    #: Ports can be computed from now on.
    CRC_TRUSTED = auto()
    #: What was known is wrong.
    CHANGED = auto()


class SwitchHash:
    def __init__(self, switch: int, declared: Crc | None, hops: Hops) -> None:
        self._name, self._declared, self._hops = hops.name(switch), declared, hops
        self._answers: OrderedDict[Question, int] = OrderedDict()
        self._crc, self._warned = declared, False
        self._repeats = self._crc_agreements = 0
        self._contradicted = False
        self._shunned_until = -math.inf

    @property
    def computed(self) -> bool:
        return self._crc is not None and self._crc_agreements >= _CRC_AGREEMENTS

    @property
    def repeatable(self) -> bool:
        return self._repeats >= _REPEATS or self.computed

    def why_unusable(self, now: float) -> str:
        if now >= self._shunned_until:
            return ""
        return f"the hash of {self._name} is not repeatable: one header left by different links"

    def known(self, question: Question) -> int | None:
        return self._predicted(question) if self.computed else self._answers.get(question)

    def sift(self, hop: Hop, header: Header, ports: NDArray[np.int32]) -> NDArray[np.int32]:
        """Return the ports that the trusted CRC sends over the hop's link."""
        assert self._crc
        fields = self._hops.fields(hop.question(header, 0).header)
        hashes = hash_ports(self._crc, fields, "dst_port" if hop.backward else "src_port", ports)
        wanted: NDArray[np.bool_] = hashes % len(hop.among) == hop.among.index(hop.link)
        return ports[wanted]

    def learn(self, question: Question, link: int, now: float) -> News:
        expected = self.known(question)
        if expected is not None and expected != link:
            # Once may be a change of members. Again before it has proved steady, it is no hash.
            if self._contradicted and not self.repeatable:
                self._shunned_until = now + _SHUN_SECONDS
            self.forget()
            self._contradicted = True
            return News.CHANGED
        if expected is not None:
            self._repeats += 1
            return News.NONE
        self._answers[question] = link
        if len(self._answers) > _MAX_ANSWERS:
            self._answers.popitem(last=False)
        if self._crc and self._predicted(question) != link:
            if not self._warned:
                log.warning(
                    "probes disagree with the declared hash of %s; not using it", self._name
                )
            self._crc, self._warned = None, True
        self._crc_agreements += 1
        return News.CRC_TRUSTED if self.computed else News.NONE

    def forget(self) -> None:
        self._answers.clear()
        self._crc, self._repeats, self._crc_agreements = self._declared, 0, 0
        self._contradicted = False

    def _predicted(self, question: Question) -> int:
        assert self._crc
        members = self._hops.members(question)
        return members[self._crc.of_header(self._hops.fields(question.header)) % len(members)]
