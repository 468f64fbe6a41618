"""Pins as rules: from the controller's arrays to each switch's keys, and the answers back."""

from collections.abc import Iterator, Mapping
from itertools import compress
from typing import cast

import numpy as np

from isn_controller.allocator.graph import IndexArray, IntArray
from isn_controller.routing.forwarding import Forwarding
from isn_controller.southbound.driver import News, Pins
from isn_controller.southbound.openflow.rules import (
    ACK_PRIORITY,
    MAX_PORT,
    PIN_KEY,
    PIN_PRIORITY,
    pin_fields,
    pin_match,
)
from isn_controller.southbound.openflow.switch import ProgrammedSwitch


class Pinning:
    def __init__(self, forwarding: Forwarding, switches: Mapping[int, ProgrammedSwitch]) -> None:
        self._forwarding = forwarding
        self._switches = switches
        self._head = forwarding.graph.head
        self._address = np.array(forwarding.address, np.uint32)
        self._by_address = np.argsort(self._address)
        #: By switch: the pins that it has yet to answer about, with their tags.
        self._awaited: dict[int, list[tuple[list[bytes], IndexArray]]] = {}
        #: By switch: what its pins had matched when it was last read, and those that stood still.
        self._matched_bytes: dict[int, Mapping[bytes, int]] = {}
        self._unused: dict[int, set[bytes]] = {}

    def pin(self, pins: Pins, tags: IndexArray, news: News) -> None:
        for switch, rows, keys in self._by_switch(pins):
            assert switch.sync
            groups = self._groups(switch, pins.link[rows], pins.header[rows, 1])
            own_tags = tags[rows]
            if switch.left_alone or switch.foreign.may_be_hidden or None in groups:
                causes = [switch.objection(pin_match(key)) for key in keys]
                kept = [
                    not cause and bool(group) for cause, group in zip(causes, groups, strict=True)
                ]
                news.refused += [
                    (tag, why) for tag, why in zip(own_tags.tolist(), causes, strict=True) if why
                ]
                keys, groups = list(compress(keys, kept)), list(compress(groups, kept))
                own_tags = own_tags[kept]
            switch.sync.pin(keys, cast(list[int], groups))
            self._awaited.setdefault(switch.index, []).append((keys, own_tags))
            self.collect(switch, news)

    def unpin(self, pins: Pins) -> None:
        for switch, _, keys in self._by_switch(pins):
            assert switch.sync
            switch.sync.unpin(keys)

    def collect(self, switch: ProgrammedSwitch, news: News) -> None:
        """Put in the news the pins that the switch has answered about."""
        if not (switch.sync and self._awaited.get(switch.index)):
            return
        table, awaited = switch.sync.pins, []
        for keys, tags in self._awaited[switch.index]:
            if not table.is_settled(keys):
                awaited.append((keys, tags))
            elif table.refused:
                causes = list(map(table.refused.get, keys))
                news.confirmed.append(tags[[cause is None for cause in causes]])
                for tag, cause in zip(tags.tolist(), causes, strict=True):
                    if cause:
                        news.refused.append((tag, f"{switch.name} refused the rule: {cause}"))
            else:
                news.confirmed.append(tags)
        self._awaited[switch.index] = awaited

    def forget(self, switch: int) -> None:
        self._awaited.pop(switch, None)

    def counted(self, switch: int, matched_bytes: Mapping[bytes, int], news: News) -> None:
        before = self._matched_bytes.get(switch, {})
        unused = {key for key, count in matched_bytes.items() if before.get(key) == count}
        was_unused = self._unused.get(switch, set())
        for keys, in_use in ((unused - was_unused, False), (was_unused - unused, True)):
            if keys:
                news.in_use.append((self._headers(keys), in_use))
        self._matched_bytes[switch] = matched_bytes
        self._unused[switch] = unused

    def _by_switch(self, pins: Pins) -> Iterator[tuple[ProgrammedSwitch, IndexArray, list[bytes]]]:
        """Yield each connected switch, with the places and the keys of its pins."""
        at = self._head[pins.link ^ 1]
        order = np.argsort(at, kind="stable")
        indices, starts = np.unique(at[order], return_index=True)
        stops = [*starts.tolist()[1:], len(order)]
        keys: list[bytes] = []
        for index, start, stop in zip(indices.tolist(), starts.tolist(), stops, strict=False):
            if (switch := self._switches[index]).sync:
                keys = keys or self._keys(pins, order)
                yield switch, order[start:stop], keys[start:stop]

    def _keys(self, pins: Pins, order: IndexArray) -> list[bytes]:
        src, dst, protocol, src_port, dst_port = pins.header[order].T
        keys = np.zeros(len(order), PIN_KEY)
        first = np.where(pins.is_ack[order], ACK_PRIORITY, PIN_PRIORITY)
        keys["priority"] = first + 2 * (src_port > 0) + (dst_port > 0)
        keys["src"] = self._address[src]
        keys["dst"] = self._address[dst]
        keys["protocol"] = protocol
        keys["src_port"] = src_port
        keys["dst_port"] = dst_port
        only_from = pins.only_from[order]
        for place in np.flatnonzero(only_from >= 0).tolist():
            link = int(only_from[place])
            port = self._switches[int(self._head[link ^ 1])].port_of(link)
            keys["in_port"][place] = port or MAX_PORT  # if it is missing, one that no packet has
        return cast(list[bytes], keys.view(f"V{PIN_KEY.itemsize}").tolist())

    def _groups(self, switch: ProgrammedSwitch, links: IntArray, dst: IntArray) -> list[int | None]:
        forwarding = self._forwarding
        numbers = forwarding.hop_set_numbers(np.full(len(links), switch.index, np.int32), dst)
        choices = (numbers.astype(np.int64) << 32 | links).tolist()
        groups = {
            choice: switch.group_for(choice & 0xFFFFFFFF, forwarding.hop_sets[choice >> 32])
            for choice in set(choices)
        }
        return list(map(groups.__getitem__, choices))

    def _headers(self, keys: set[bytes]) -> IntArray:
        """An address that is no NIC's gives a header that no flow has."""
        fields = pin_fields(keys)
        columns = []
        for addresses in (fields["src"], fields["dst"]):
            places = self._address.searchsorted(addresses, sorter=self._by_address)
            nics = self._by_address[places % len(self._address)]
            columns.append(np.where(self._address[nics] == addresses, nics, -1))
        columns += [fields["protocol"], fields["src_port"], fields["dst_port"]]
        return np.stack(columns, axis=1).astype(np.int32)
