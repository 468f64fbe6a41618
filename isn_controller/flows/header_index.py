"""Finding an aggregate's row by its header: a hash table of row numbers, with linear probing.

A dict would need an object for each key, and stops the event loop for a quarter of a second when it
grows past a million of them.
"""

import numpy as np

from isn_controller.allocator.graph import IndexArray, IntArray
from isn_controller.allocator.jit import leaf_kernel, scramble, wide
from isn_controller.flows.columns import AggregateRows


@leaf_kernel
def _first_slot(slots: IntArray, header: IntArray) -> int:
    mixed = 0
    for field in header:
        mixed = scramble(mixed ^ wide(field))
    return wide(mixed & (len(slots) - 1))


@leaf_kernel
def _slot_of(slots: IntArray, held: IntArray, header: IntArray) -> int:
    """Return the slot that has this header's row, or the empty one where it would go."""
    slot = _first_slot(slots, header)
    while slots[slot]:
        equal = True
        for field in range(len(header)):
            equal &= held[slots[slot], field] == header[field]
        if equal:
            break
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@leaf_kernel
def _find(
    slots: IntArray, held: IntArray, headers: IntArray, spare: IndexArray, found: IndexArray
) -> int:
    """Headers that have no row take the spare ones, while those last. Return how many did."""
    taken = 0
    for place in range(len(headers)):
        slot = _slot_of(slots, held, headers[place])
        if not slots[slot] and taken < len(spare):
            slots[slot] = spare[taken]
            for field in range(headers.shape[1]):
                held[spare[taken], field] = headers[place, field]
            taken += 1
        found[place] = slots[slot]
    return taken


@leaf_kernel
def _insert(slots: IntArray, held: IntArray, rows: IndexArray) -> None:
    for row in rows:
        slot = _first_slot(slots, held[row])
        while slots[slot]:
            slot = (slot + 1) & (len(slots) - 1)
        slots[slot] = row


@leaf_kernel
def _remove(slots: IntArray, held: IntArray, rows: IndexArray) -> None:
    mask = len(slots) - 1
    for row in rows:
        gap = _slot_of(slots, held, held[row])
        slot = (gap + 1) & mask
        while slots[slot]:  # those that had passed over the gap move back into it
            if (slot - _first_slot(slots, held[slots[slot]])) & mask >= (slot - gap) & mask:
                slots[gap] = slots[slot]
                gap = slot
            slot = (slot + 1) & mask
        slots[gap] = 0


_NO_ROWS = np.zeros(0, np.int64)
#: A little over a half, so that the largest table just fits without growing again.
_FULLEST = 0.55


class HeaderIndex:
    """It makes and frees the rows of `aggregates`."""

    def __init__(self, aggregates: AggregateRows) -> None:
        self._aggregates = aggregates
        self._slots = np.zeros(16, np.int32)

    def find(self, headers: IntArray) -> IndexArray:
        """Return each header's row, or 0."""
        return self._look_up(headers, _NO_ROWS)[0]

    def find_or_make(self, headers: IntArray) -> IndexArray:
        aggregates = self._aggregates
        spare = aggregates.allocate(int(np.count_nonzero(self.find(headers) == 0)))
        if len(aggregates) > _FULLEST * len(self._slots):
            held = self._slots[self._slots > 0].astype(np.int64)
            held.sort()  # their headers are then read in order
            self._slots = np.zeros(2 << len(aggregates).bit_length(), np.int32)
            _insert(self._slots, aggregates.header, held)
        found, taken = self._look_up(headers, spare)
        aggregates.live[spare[taken:]] = False  # some new headers came twice
        return found

    def free(self, rows: IndexArray) -> None:
        _remove(self._slots, self._aggregates.header, rows.astype(np.int64))
        self._aggregates.free(rows)

    def _look_up(self, headers: IntArray, spare: IndexArray) -> tuple[IndexArray, int]:
        found = np.empty(len(headers), np.int64)
        headers = np.require(headers, np.int32, ["C", "W"])
        return found, _find(self._slots, self._aggregates.header, headers, spare, found)
