"""What is known of one switch's hash, and how far it can be trusted.

There are three sources, the surest first: a declared CRC that probes have borne out, the answers
themselves, and a linear fit to them.
"""

import logging
import math
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from isn_controller.allocator.crc import Crc
from isn_controller.allocator.graph import NO_LINK
from isn_controller.allocator.ports import Ports
from isn_controller.routing.next_hops import Links
from isn_controller.steering.declared import DeclaredCrc
from isn_controller.steering.hops import Hop, Hops, ProbeKey
from isn_controller.steering.linear import LinearFit, NotLinearError, Sifted
from isn_controller.steering.steadiness import Steadiness
from isn_controller.topology.headers import Header

log = logging.getLogger(__name__)

_MAX_ANSWERS = 4096
_MAX_GROUPS = 16
#: A hash that changes this often in this time is not steady.
_MAX_CHANGES = 5
_RESTLESS_SECONDS = 60.0
#: If a second trusted fit fails within this time, none is made for as long.
_NO_FIT_SECONDS = 600.0
#: So many different probes must bear out old knowledge, before the rest of it is trusted again.
_RECHECKS = 3


class Kind(Enum):
    UNKNOWN = "unknown"
    DECLARED = "declared"
    LINEAR = "linear"
    NOT_LINEAR = "not_linear"
    QUEUE_PAIR_NUMBER = "queue_pair_number"
    NOT_REPEATABLE = "not_repeatable"


class StoredFit(NamedTuple):
    members: Links
    links: list[int]
    relations: list[int]


class SwitchHash:
    def __init__(self, switch: int, crc: Crc | None, hops: Hops) -> None:
        #: When answers last contradicted what was known.
        self.changed_at = -math.inf
        #: `stored_fits` has changed since it was last stored.
        self.is_unsaved = False
        self._name = hops.name(switch)
        self._hops = hops
        self._crc = crc
        self._declared = crc and DeclaredCrc(crc, hops)
        self._has_warned = False
        self._answers: OrderedDict[ProbeKey, int] = OrderedDict()
        #: By the group's members. None if its hash is not linear.
        self._fits: dict[Links, LinearFit | None] = {}
        self._fit_failed_at = -math.inf
        self._no_fit_until = -math.inf
        #: By kind of traffic.
        self._steadiness: dict[int, Steadiness] = defaultdict(Steadiness)
        self._changes: deque[float] = deque(maxlen=_MAX_CHANGES)
        #: Since `grow_old`: how many more answers must agree, the probes that are out for that,
        #: and all that have been answered.
        self._rechecks_due = 0
        self._rechecking: list[ProbeKey] = []
        self._fresh: set[ProbeKey] = set()

    @property
    def kind(self) -> Kind:
        for steadiness in self._steadiness.values():
            if steadiness.has_failed:
                return Kind.QUEUE_PAIR_NUMBER if steadiness.hashes_number else Kind.NOT_REPEATABLE
        if self._computed:
            return Kind.DECLARED
        if any(fit and fit.is_trusted for fit in self._fits.values()):
            return Kind.LINEAR
        is_steady = any(each.is_proved for each in self._steadiness.values())
        return Kind.NOT_LINEAR if is_steady and None in self._fits.values() else Kind.UNKNOWN

    @property
    def trouble(self) -> str:
        """Why flows through it could not be steered when that was last tried."""
        failed = (each for each in self._steadiness.values() if each.has_failed)
        return next(map(self._why_unsteady, failed), "")

    def steadiness(self, header: Header) -> Steadiness:
        return self._steadiness[self._hops.traffic(header)]

    def why_unusable(self, header: Header, now: float) -> str:
        steadiness = self.steadiness(header)
        return self._why_unsteady(steadiness) if now < steadiness.shunned_until else ""

    def predicts(self, members: Links) -> bool:
        """Tell whether ports can be computed for this group."""
        return bool(self._computed or self._trusted_fit(members))

    def is_not_linear(self, members: Links) -> bool:
        return members in self._fits and self._fits[members] is None

    def answer_to(self, key: ProbeKey) -> int | None:
        return self._answers.get(key)

    def known(self, key: ProbeKey) -> int | None:
        if computed := self._computed:
            return computed.predict(key)
        if (link := self._answers.get(key)) is not None:
            return link
        fit = self._trusted_fit(self._hops.members(key))
        return fit.predict(key) if fit else None

    def is_guess(self, key: ProbeKey) -> bool:
        """Tell whether what is `known` of it is a prediction for a pair that is not checked."""
        if computed := self._computed:
            return not computed.holds_for(key.header)
        if key in self._answers:
            return False
        fit = self._trusted_fit(self._hops.members(key))
        return not (fit and fit.is_checked(key))

    def is_sure(self, key: ProbeKey) -> bool:
        """Tell whether what is `known` of it needs no further probe."""
        is_fresh = not self._rechecks_due or key in self._fresh
        return is_fresh and self.steadiness(key.header).is_proved and not self.is_guess(key)

    def probe_for(self, key: ProbeKey, is_pending: Callable[[ProbeKey], bool]) -> ProbeKey:
        """Return the probe to wait for: this one, unless another that is under way will do."""
        fit = self._trusted_fit(self._hops.members(key))
        if fit and not self._computed and self.is_guess(key):
            return fit.probe_for(key, is_pending)
        if self._rechecks_due and self.known(key) is not None and not is_pending(key):
            self._rechecking = list(filter(is_pending, self._rechecking))
            if len(self._rechecking) >= self._rechecks_due:
                return self._rechecking[0]
            self._rechecking.append(key)
        return key

    def sift(self, hop: Hop, header: Header, ports: Ports) -> Sifted:
        """It `predicts` for the hop's group."""
        if computed := self._computed:
            return Sifted(computed.sift(hop, header, ports), ports[:0])
        fit = self._trusted_fit(hop.among)
        assert fit
        return fit.sift(hop.key(header, 0), self._hops.seen_as(hop.link), ports, not hop.backward)

    def unpredicted(self, hop: Hop, header: Header, ports: Ports) -> Ports:
        """Return the source ports that its trusted fit says nothing of, or is not sure of."""
        fit = self._trusted_fit(hop.among)
        if self._computed or not fit:
            return ports[:0]
        key = hop.key(header, 0)
        unknown = fit.sift(key, NO_LINK, ports, True).unknown
        return unknown if len(unknown) else fit.unconfirmed_ports(key, ports)

    def learn(self, key: ProbeKey, link: int, now: float) -> bool:
        """Take an answer. Tell whether it shows that what was known is wrong."""
        members = self._hops.members(key)
        computed = self._computed
        expected = computed.predict(key) if computed else self._answers.get(key)
        if expected is not None and expected != link:
            self._take_change(key.header, now)
            return True
        is_new = expected is None
        was_foreseen = not is_new
        if self._declared and self._declared.predict(key) == link:
            self._declared.agree(key.header, is_new)
        elif self._declared:
            self._distrust_crc()
        if is_new:
            was_trusted = self.predicts(members) and not self._computed
            try:
                was_foreseen = self._fit(members, key, link, now)
            except NotLinearError:
                if was_trusted:
                    self._take_failed_fit(now)
                    return True
                self._drop_fit(members)
            self._answers[key] = link
            if len(self._answers) > _MAX_ANSWERS:
                self._fresh.discard(self._answers.popitem(last=False)[0])
        if was_foreseen:
            self.steadiness(key.header).agree(len(members))
        if self._rechecks_due and key not in self._fresh:
            self._fresh.add(key)
            self._rechecks_due -= was_foreseen
        return False

    def grow_old(self) -> None:
        """Nothing has been asked for a while, and routers do not say when their groups change."""
        self._rechecks_due = _RECHECKS
        self._fresh.clear()

    def forget(self) -> None:
        """It is known to hash in another way now."""
        self._start_over()
        for steadiness in self._steadiness.values():
            steadiness.excuse()

    def members_changed(self, is_outdated: Callable[[ProbeKey], bool]) -> None:
        """A group may come back with its members in another order, so fits are tested again."""
        for key in list(filter(is_outdated, self._answers)):
            del self._answers[key]
        self._fits = {
            members: LinearFit(fit.links, fit.relations)
            for members, fit in self._fits.items()
            if fit and (fit.is_trusted or fit.is_inherited)
        }
        if self._crc and not self._declared:  # it may have been judged by the wrong members
            self.forget()

    def stored_fits(self) -> list[StoredFit]:
        return [
            StoredFit(members, fit.links, fit.relations)
            for members, fit in self._fits.items()
            if fit and (fit.is_trusted or fit.is_inherited)
        ]

    def restore(self, members: Links, fit: LinearFit) -> None:
        self._fits[members] = fit

    @property
    def _computed(self) -> DeclaredCrc | None:
        return self._declared if self._declared and self._declared.is_trusted else None

    def _trusted_fit(self, members: Links) -> LinearFit | None:
        fit = self._fits.get(members)
        return fit if fit and fit.is_trusted else None

    def _fit(self, members: Links, key: ProbeKey, link: int, now: float) -> bool:
        if members not in self._fits:
            if len(self._fits) == _MAX_GROUPS:
                del self._fits[next(iter(self._fits))]
            self._fits[members] = LinearFit() if now >= self._no_fit_until else None
        if not (fit := self._fits[members]):
            return False
        before = fit.is_trusted, fit.size
        was_foreseen = fit.observe(key, link)
        self.is_unsaved |= fit.is_trusted and before != (True, fit.size)
        return was_foreseen

    def _drop_fit(self, members: Links) -> None:
        fit = self._fits[members]
        if fit and fit.is_inherited:  # the switch has changed since, and may be linear still
            self._fits[members] = LinearFit()
            self.is_unsaved = True
        else:
            self._fits[members] = None

    def _take_failed_fit(self, now: float) -> None:
        """The hash has changed, or is only nearly linear."""
        if now < self._fit_failed_at + _NO_FIT_SECONDS:
            self._no_fit_until = now + _NO_FIT_SECONDS
        self._fit_failed_at = self.changed_at = now
        self._start_over()

    def _take_change(self, header: Header, now: float) -> None:
        self.changed_at = now
        self._changes.append(now)
        is_full = len(self._changes) == _MAX_CHANGES
        self.steadiness(header).contradict(
            now, is_full and now - self._changes[0] < _RESTLESS_SECONDS
        )
        was_proved = self._declared and self._declared.holds_for_all
        self._start_over()
        if self._declared and not was_proved:
            self._distrust_crc()

    def _start_over(self) -> None:
        self._answers.clear()
        self._rechecks_due = 0
        self.is_unsaved |= bool(self.stored_fits())
        self._fits.clear()
        self._declared = self._crc and DeclaredCrc(self._crc, self._hops)
        for steadiness in self._steadiness.values():
            steadiness.start_over()

    def _distrust_crc(self) -> None:
        if not self._has_warned:
            log.warning("probes disagree with the declared hash of %s; not using it", self._name)
        self._has_warned = True
        self._declared = None

    def _why_unsteady(self, steadiness: Steadiness) -> str:
        if steadiness.hashes_number:
            return f"the hash of {self._name} takes in the queue pair's number"
        return (
            f"the hash of {self._name} is not repeatable: one header left by different links, as "
            "when packets are sprayed"
        )
