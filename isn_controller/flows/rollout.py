"""Rolling paths out to the switches: a pin at each hop that has a choice, in waves.

The first wave is each path's last such hop. A path goes on to its next when its own switches have
confirmed, so a packet is never sent towards a pin that is not there yet, and a slow switch holds up
only the paths through it.

A TCP flow's ACKs are pinned to the same path backwards. Left to ECMP, the ACKs of several flows
can land on one full link and slow the flow that owns it by a few percent each.
"""

import numpy as np

from isn_controller.allocator.graph import NO_LINK, BoolArray, Graph, IndexArray, IntArray
from isn_controller.flows.columns import AggregateRows
from isn_controller.flows.intents import DST, PROTOCOL, REVERSED, SRC
from isn_controller.routing.forwarding import Forwarding
from isn_controller.southbound.driver import Driver, Pins
from isn_controller.topology.headers import Protocol


def pins_by_switch(graph: Graph, pin_links: IntArray) -> IndexArray:
    by_link = np.bincount(pin_links[pin_links != NO_LINK], minlength=len(graph.head))
    return np.bincount(graph.tail + 1, by_link, len(graph.tier) + 1)[1:].astype(np.int64)


class Rollout:
    """A pin's tag is its row, under the number of the rollout that it belongs to."""

    def __init__(self, aggregates: AggregateRows, forwarding: Forwarding, driver: Driver) -> None:
        self._aggregates = aggregates
        self._forwarding = forwarding
        self._driver = driver
        #: By link: the switch that it leaves. NO_LINK finds the last entry.
        self._tail = np.append(forwarding.graph.tail, -1)
        self._hops = aggregates.pin_link.shape[1] // 2
        self._number = 0
        #: The rows whose last wave has been confirmed, until they are taken.
        self.finished: list[IndexArray] = []

    def start(self, rows: IndexArray, wanted: BoolArray) -> BoolArray:
        """Pin the `wanted` rows to their paths, and unpin the rest. Return which meet a choice."""
        aggregates = self._aggregates
        links = np.full((len(rows), 2 * self._hops), NO_LINK, np.int32)
        only_from = links.copy()
        chooses = np.zeros(len(rows), np.bool_)
        if wanted.any():
            links[wanted], only_from[wanted], chooses[wanted] = self._pins_of(rows[wanted])
        self._unpin_others(rows, links, only_from)
        aggregates.pin_link[rows] = links
        aggregates.pin_only_from[rows] = only_from
        self._number = self._number % 0x7FFFFFFF + 1
        aggregates.rollout[rows] = self._number
        aggregates.wave[rows] = 0
        self._next_wave(rows[wanted])
        return chooses

    def rows_of(self, tags: IndexArray) -> IndexArray:
        """Return each tag's row, or 0 if its rollout has ended."""
        rows = tags & 0xFFFFFFFF
        is_current = self._aggregates.rollout[rows] == tags >> 32
        return np.where(is_current & (self._aggregates.stale[rows] == 0), rows, 0)

    def confirm(self, tags: IndexArray) -> None:
        rows = self.rows_of(tags)
        rows, counts = np.unique(rows[rows > 0], return_counts=True)
        awaited = self._aggregates.awaited
        awaited[rows] -= counts.astype(np.int8)
        self._next_wave(rows[awaited[rows] == 0])

    def _pins_of(self, rows: IndexArray) -> tuple[IntArray, IntArray, BoolArray]:
        aggregates, forwarding, hops = self._aggregates, self._forwarding, self._hops
        path, header = aggregates.path[rows], aggregates.header[rows]
        backwards = (path != NO_LINK).sum(axis=1)[:, None] - 1 - np.arange(hops + 2)
        has_acks = (backwards >= 0) & (header[:, PROTOCOL, None] == Protocol.TCP)
        back = np.where(has_acks, np.take_along_axis(path, backwards, 1) ^ 1, NO_LINK)
        ingress, link, onward = (
            np.hstack([path[:, first : first + hops], back[:, first : first + hops]])
            for first in range(3)
        )
        place, slot = np.nonzero(onward != NO_LINK)
        nic = header[place, np.where(slot < hops, DST, SRC)]
        switch = self._tail[link[place, slot]]
        is_choice = forwarding.have_choice(switch, nic)
        chooses = np.zeros(len(rows), np.bool_)
        chooses[place[is_choice & (slot < hops)]] = True
        pinned = is_choice & self._driver.programmed[switch]
        at = place[pinned], slot[pinned]
        links = np.full_like(link, NO_LINK)
        only_from = links.copy()
        links[at] = link[at]
        only_from[at] = np.where(forwarding.are_detours(link[at], nic[pinned]), ingress[at] ^ 1, -1)
        return links, only_from, chooses

    def _unpin_others(self, rows: IndexArray, links: IntArray, only_from: IntArray) -> None:
        """An old pin stays only where a new one will replace it. Without it, packets are hashed."""
        aggregates = self._aggregates
        old = aggregates.pin_link[rows]
        if not (old != NO_LINK).any():
            return
        shape = len(rows), 2, self._hops
        same = self._tail[old].reshape(*shape, 1) == self._tail[links].reshape(shape)[:, :, None]
        same &= (
            aggregates.pin_only_from[rows].reshape(*shape, 1)
            == only_from.reshape(shape)[:, :, None]
        )
        place, slot = np.nonzero((old != NO_LINK) & ~same.any(axis=3).reshape(old.shape))
        if len(place):
            self._driver.unpin(self._pins(rows[place], slot))

    def _next_wave(self, rows: IndexArray) -> None:
        if not len(rows):
            return
        aggregates = self._aggregates
        aggregates.wave[rows] += 1
        pinned = (aggregates.pin_link[rows] != NO_LINK).reshape(len(rows), 2, self._hops)
        wave = pinned[:, :, ::-1].cumsum(axis=2)[:, :, ::-1]
        due = (pinned & (wave == aggregates.wave[rows, None, None])).reshape(len(rows), -1)
        aggregates.awaited[rows] = counts = due.sum(axis=1)
        self.finished.append(rows[counts == 0])
        place, slot = np.nonzero(due)
        if len(place):
            rows = rows[place]
            tags = aggregates.rollout[rows].astype(np.int64) << 32 | rows
            self._driver.pin(self._pins(rows, slot), tags)

    def _pins(self, rows: IndexArray, slot: IndexArray) -> Pins:
        aggregates, is_ack = self._aggregates, slot >= self._hops
        header = aggregates.header[rows]
        header[is_ack] = header[is_ack][:, REVERSED]
        return Pins(
            header, aggregates.pin_link[rows, slot], aggregates.pin_only_from[rows, slot], is_ack
        )
