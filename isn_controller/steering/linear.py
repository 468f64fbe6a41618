"""A linear hash, fitted to the answers that probes bring.

Switch silicon hashes with a CRC or with XOR. For a group whose size is a power of two, the next hop
then has a label: the XOR of one term for each set bit of the ports, and one for the rest of the
header. No term is known, nor which next hop has which label, and none needs to be. Two answers for
one pair of NICs say that some terms and two labels XOR to zero. That is a *relation*, and it holds
for every pair. Relations are kept as bit masks in reduced echelon form, so that whatever follows
from them is found by a few XORs.

An answer that follows from the others is a test that the fit did not know of. A hash that is not
linear soon gives relations by which two next hops have one label.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from isn_controller.allocator.ports import Ports, xor_table
from isn_controller.steering.hops import ProbeKey

#: In a mask: the destination port's bits, then the source port's, then one for each next hop.
_SRC_SHIFT = 16
_FIRST_LINK_BIT = 32
#: A fit is trusted after so many tests, which chance would pass once in 2 to this power.
_LEAST_TESTS = 8
_TRUST_BITS = 24
#: So many of a pair's predictions are probed as well, before the rest are taken on trust.
PAIR_CHECKS = 3
_MOST_PAIRS = 4096


class NotLinearError(ValueError):
    pass


class Sifted(NamedTuple):
    #: The ports that are predicted to take a link. With none, those that have no prediction.
    hits: Ports
    unknown: Ports


@dataclass(slots=True)
class _Pair:
    #: The mask of its first answer.
    first: int = 0
    checks: int = 0
    asked: list[ProbeKey] = field(default_factory=list)


class _PortTerms:
    """The terms of one port's bits, as coordinates in the space that they span."""

    def __init__(self, terms: list[int]) -> None:
        self._basis: list[tuple[int, int]] = []
        coordinates = []
        for term in terms:
            place, rest = self._split(term)
            if rest:
                place |= 1 << len(self._basis)
                self._basis.append((rest & -rest, rest))
            coordinates.append(place)
        self._low = xor_table(coordinates[:8])
        self._high = xor_table(coordinates[8:])

    def of_ports(self, ports: Ports) -> Ports:
        return np.asarray(self._high.take(ports >> 8) ^ self._low.take(ports & 0xFF))

    def of_mask(self, mask: int) -> int:
        """Return -1 for one that no port has."""
        place, rest = self._split(mask)
        return -1 if rest else place

    def _split(self, mask: int) -> tuple[int, int]:
        place = 0
        for number, (pivot, row) in enumerate(self._basis):
            if mask & pivot:
                mask ^= row
                place |= 1 << number
        return place, mask


class LinearFit:
    """Of one group of next hops in one switch."""

    def __init__(self, links: Sequence[int] = (), relations: Iterable[int] = ()) -> None:
        """With arguments it is an earlier fit, which has to pass its tests again."""
        self.is_inherited = bool(links)
        self._bit_of: dict[int, int] = {}
        #: By its lowest bit, which no other has.
        self._relations: dict[int, int] = {}
        self._pivots = 0
        self._link_of: dict[int, int] = {}
        self._terms: dict[int, _PortTerms] = {}
        self._pairs: OrderedDict[tuple[int, ...], _Pair] = OrderedDict()
        #: Of an earlier fit, the links that no probe has taken since. Two may have changed places.
        self._unconfirmed = set(links)
        self._tests = 0
        self._evidence_bits = 0.0
        for link in links:
            self._bit(link)
        for relation in relations:
            if relation >> _FIRST_LINK_BIT + len(links):
                raise ValueError("a relation is of a link that the group lacks")
            self._add(relation)

    @property
    def links(self) -> list[int]:
        """The next hops that have answered, in the order of their bits."""
        return list(self._bit_of)

    @property
    def relations(self) -> list[int]:
        return list(self._relations.values())

    @property
    def size(self) -> int:
        return len(self._bit_of) + len(self._relations)

    @property
    def is_trusted(self) -> bool:
        return self._tests >= _LEAST_TESTS and self._evidence_bits >= _TRUST_BITS

    def predict(self, key: ProbeKey) -> int | None:
        pair = self._pairs.get(_pair_of(key))
        if not pair or not pair.first:
            return None
        return self._link_of.get(self._reduce(pair.first ^ _mask(key)))

    def is_checked(self, key: ProbeKey) -> bool:
        pair = self._pairs.get(_pair_of(key))
        return pair is not None and pair.checks >= PAIR_CHECKS and not self._is_unconfirmed(key)

    def probe_for(self, key: ProbeKey, is_pending: Callable[[ProbeKey], bool]) -> ProbeKey:
        """Return the probe to wait for: this one, unless others that are under way will do."""
        pair = self._pair(key)
        pair.asked = list(filter(is_pending, pair.asked))
        is_unknown = pair.first and self.predict(key) is None
        if key in pair.asked or is_unknown or self._is_unconfirmed(key):
            return key
        needed = PAIR_CHECKS - pair.checks if pair.first else 1
        if pair.asked and len(pair.asked) >= needed:
            return pair.asked[-1]
        pair.asked.append(key)
        return key

    def observe(self, key: ProbeKey, link: int) -> bool:
        """Take an answer that is new, and tell whether it was predicted. May raise."""
        pair = self._pair(key)
        mask = _mask(key) | self._bit(link)
        if not pair.first:
            pair.first = mask
            return False
        if mask == pair.first or self._add(mask ^ pair.first):
            return False
        self._unconfirmed.discard(link)
        pair.checks += 1
        self._tests += 1
        self._evidence_bits += math.log2(max(len(self._bit_of), 2))
        return True

    def sift(self, key: ProbeKey, link: int, ports: Ports, as_source: bool) -> Sifted:
        """Each of `ports` is put in the place of the key's, which is 0."""
        pair = self._pairs.get(_pair_of(key))
        if not pair or not pair.first:
            return Sifted(ports[:0], ports)
        shift = _SRC_SHIFT if as_source else 0
        if shift not in self._terms:
            self._terms[shift] = _PortTerms([self._reduce(1 << shift + bit) for bit in range(16)])
        terms = self._terms[shift]
        places = terms.of_ports(ports)
        rest = self._reduce(pair.first ^ _mask(key))
        if link in self._bit_of:
            hits = ports[places == terms.of_mask(rest ^ self._reduce(self._bit_of[link]))]
            if len(hits):
                return Sifted(hits, hits[:0])
        known = [terms.of_mask(rest ^ label) for label in self._link_of]
        return Sifted(ports[:0], ports[~np.isin(places, known)])

    def unconfirmed_ports(self, key: ProbeKey, ports: Ports) -> Ports:
        """Return source ports for each link that is yet to be confirmed."""
        hits = [self.sift(key, link, ports, True).hits[:2] for link in self._unconfirmed]
        seconds = (each[1:] for each in hits)  # in case the first has been asked already
        return np.concatenate([ports[:0], *(each[:1] for each in hits), *seconds])

    def _is_unconfirmed(self, key: ProbeKey) -> bool:
        return bool(self._unconfirmed) and self.predict(key) in self._unconfirmed

    def _pair(self, key: ProbeKey) -> _Pair:
        pair = self._pairs.setdefault(_pair_of(key), _Pair())
        if len(self._pairs) > _MOST_PAIRS:
            self._pairs.popitem(last=False)
        return pair

    def _bit(self, link: int) -> int:
        if link not in self._bit_of:
            bit = self._bit_of[link] = 1 << _FIRST_LINK_BIT + len(self._bit_of)
            self._link_of[bit] = link
        return self._bit_of[link]

    def _reduce(self, mask: int) -> int:
        pivots = mask & self._pivots
        while pivots:
            pivot = pivots & -pivots
            mask ^= self._relations[pivot]
            pivots ^= pivot
        return mask

    def _add(self, relation: int) -> bool:
        """Tell whether it is news."""
        relation = self._reduce(relation)
        if not relation:
            return False
        pivot = relation & -relation
        for other, row in self._relations.items():
            if row & pivot:
                self._relations[other] = row ^ relation
        self._relations[pivot] = relation
        self._pivots |= pivot
        self._terms.clear()
        self._link_of = {self._reduce(bit): link for link, bit in self._bit_of.items()}
        if len(self._link_of) < len(self._bit_of):
            raise NotLinearError("two next hops have one label")
        return True


def _pair_of(key: ProbeKey) -> tuple[int, ...]:
    """Some switches hash the port that a packet came in by."""
    return (*key.header[:3], key.ingress)


def _mask(key: ProbeKey) -> int:
    return key.header.src_port << _SRC_SHIFT | key.header.dst_port
