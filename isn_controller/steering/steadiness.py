"""Whether a switch sends one header the same way every time.

Some spray packets over their links, and some hash the queue pair's number. They may do so for RoCE
alone, or for one traffic class, so each kind of traffic is judged by itself. RoCE probes have a new
number each time, and a switch that hashes it looks unsteady too.
"""

import math

#: Chance passes for a hash once in 2 to this power, and never in fewer answers than this.
_PROOF_BITS = 12
_LEAST_ANSWERS = 3
#: An unsteady switch is left alone for the first time, which doubles up to the second.
_SHUN_SECONDS = 60.0
_LONGEST_SHUN_SECONDS = 3600.0
_ALMOST_ONE = 1 - 1e-9


def _worth(choices: int) -> float:
    return 1 / max(math.ceil(_PROOF_BITS / math.log2(max(choices, 2))), _LEAST_ANSWERS)


class Steadiness:
    def __init__(self) -> None:
        #: It was found unsteady, and has not proved steady since.
        self.has_failed = False
        #: When it was, headers with the same queue pair's number did keep to one link.
        self.hashes_number = False
        self.shunned_until = -math.inf
        self._shun_seconds = _SHUN_SECONDS
        #: Parts of the proof: those that have come, and the repeats that were asked for.
        self._proof = 0.0
        self._asked = 0.0
        self._was_contradicted = False

    @property
    def is_proved(self) -> bool:
        return self._proof > _ALMOST_ONE

    def agree(self, choices: int) -> None:
        self._proof += _worth(choices)
        if self.is_proved:
            self.has_failed = self._was_contradicted = False
            self._shun_seconds = _SHUN_SECONDS

    def take_repeat(self, choices: int) -> bool:
        """Tell whether to ask a probe again, to see that the answer is the same."""
        if self.is_proved or self._asked > _ALMOST_ONE:
            return False
        self._asked += _worth(choices)
        return True

    def contradict(self, now: float, is_restless: bool) -> None:
        """Once may be a change of members. Again before it has proved steady, it is no hash."""
        if (self._was_contradicted or is_restless) and now >= self.shunned_until:
            self.has_failed = True
            self.shunned_until = now + self._shun_seconds
            self._shun_seconds = min(2 * self._shun_seconds, _LONGEST_SHUN_SECONDS)
        self._was_contradicted = True

    def start_over(self) -> None:
        self._proof = self._asked = 0.0

    def excuse(self) -> None:
        """Its hash is known to have changed, which explains a contradiction."""
        self._was_contradicted = False
