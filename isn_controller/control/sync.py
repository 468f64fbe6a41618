"""Bringing one switch's tables to the desired ones, by differences.

One batch is in flight at a time. Changes made meanwhile merge into the next, so a slow switch
gets fewer messages instead of a longer queue.
"""

from collections import Counter
from collections.abc import Iterator
from typing import TypeVar

from isn_controller.control.rules import (
    UNKNOWN_COOKIE,
    Action,
    Batch,
    Group,
    Match,
    Refusals,
    Tables,
    cookie,
    group_id,
    groups_of,
)

MAX_BATCH_RULES = 4096
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def _subjects(batch: Batch) -> Iterator[Match | int]:
    yield from map(group_id, (*batch.add_groups, *batch.mend_groups))
    yield from batch.delete_groups
    yield from batch.delete_pins + batch.delete_routes
    yield from (match for match, _ in batch.add_rules)


def _copy(source: dict[_Key, _Value], into: dict[_Key, _Value], keys: set[_Key]) -> None:
    for key in keys:
        if key in source:
            into[key] = source[key]
        else:
            del into[key]


class TableSync:
    """The desired and the confirmed tables of one connection to a switch."""

    def __init__(self, tables: Tables) -> None:
        """Start from what the switch holds. Pins that nobody claims stay until disowned."""
        rules = tables.rules
        self.desired: dict[Match, Action] = {}
        self.refused: dict[Match, str] = {}
        self._rules, self._groups = dict(rules), dict(tables.groups)
        self._wanted_groups: Counter[Group] = Counter()
        self._dirty = dict.fromkeys(match for match in rules if not match.is_pin)
        self._inherited = {match for match in rules if match.is_pin}
        #: While the tables are being read: the rules and groups that were written meanwhile.
        self._written: set[Match | int] | None = None
        self._groups_dirty = True
        self._in_flight: Batch | None = None
        self._sent: set[Match] = set()

    def want(self, match: Match, action: Action | None) -> None:
        """Desire a rule, or with None its absence."""
        if (old := self.desired.pop(match, None)) is not None:
            for group in groups_of(old):
                self._wanted_groups[group] -= 1
                if not self._wanted_groups[group]:
                    del self._wanted_groups[group]
                    self._groups_dirty = True
        if action is not None:
            self.desired[match] = action
            for group in groups_of(action):
                self._wanted_groups[group] += 1
        self.refused.pop(match, None)
        self._dirty[match] = None

    def holds(self, match: Match) -> bool:
        """Tell whether the switch has confirmed the desired rule, and nothing is on its way."""
        action = self.desired.get(match)
        if action is None or match in self._sent:
            return False
        return self._rules.get(match) == cookie(action)

    def disown_inherited(self) -> None:
        self._dirty |= dict.fromkeys(self._inherited)
        self._inherited = set()

    def begin_audit(self) -> bool:
        """Tell whether the tables may be read now. Writing goes on meanwhile."""
        if self._written is not None:
            return False
        self._written = set(_subjects(self._in_flight)) if self._in_flight else set()
        return True

    def end_audit(self, tables: Tables) -> int:
        """Believe the switch's own tables, and return in how many places they surprised."""
        if (written := self._written) is None:
            return 0
        self._written = None
        rules = {match for match, _ in tables.rules.items() ^ self._rules.items()} - written
        groups = {number for number, _ in tables.groups.items() ^ self._groups.items()} - written
        _copy(tables.rules, self._rules, rules)
        _copy(tables.groups, self._groups, groups)
        self._dirty |= dict.fromkeys(rules)
        self._groups_dirty |= bool(groups)
        return len(rules) + len(groups)

    def next_batch(self) -> Batch | None:
        if self._in_flight or not (self._dirty or self._groups_dirty):
            return None
        batch = Batch([], [], [], [], [], [])
        while self._dirty and len(self._sent) < MAX_BATCH_RULES:
            match, _ = self._dirty.popitem()
            action = self.desired.get(match)
            if action is None and match in self._rules:
                (batch.delete_pins if match.is_pin else batch.delete_routes).append(match)
                self._sent.add(match)
            elif action is not None and self._rules.get(match) != cookie(action):
                batch.add_rules.append((match, action))
                self._sent.add(match)
        actions = dict.fromkeys(action for _, action in batch.add_rules)
        needed = dict.fromkeys(group for action in actions for group in groups_of(action))
        batch.add_groups.extend(group for group in needed if group_id(group) not in self._groups)
        # Deleting a group deletes the rules that use it, so it waits until none can.
        if self._groups_dirty and not self._dirty and not self._inherited:
            self._groups_dirty = False
            wanted = {group_id(group): group for group in self._wanted_groups}
            batch.delete_groups.extend(self._groups.keys() - wanted.keys())
            batch.mend_groups.extend(g for n, g in wanted.items() if not self._groups.get(n, True))
        self._in_flight = batch if any(batch) else None
        if self._written is not None:
            self._written.update(_subjects(batch))
        return self._in_flight

    def confirm(self, refusals: Refusals) -> None:
        """Record the switch's answer to the batch in flight."""
        batch, self._in_flight = self._in_flight, None
        if batch is None:
            return
        self._sent.clear()
        for group in (*batch.add_groups, *batch.mend_groups):
            if group not in refusals.groups:
                self._groups[group_id(group)] = True
        for number in batch.delete_groups:
            del self._groups[number]
        self._groups_dirty |= bool(batch.add_groups)
        for match in (*batch.delete_pins, *batch.delete_routes):
            del self._rules[match]
        for match, action in batch.add_rules:
            if match not in refusals.rules:
                self._rules[match] = cookie(action)
                continue
            if match in self._rules:
                self._rules[match] = UNKNOWN_COOKIE
            if self.desired.get(match) == action:
                causes = (refusals.groups.get(group) for group in groups_of(action))
                self.refused[match] = next(filter(None, causes), refusals.rules[match])

    def retry_refused(self) -> None:
        self._dirty |= dict.fromkeys(self.refused)
        self.refused.clear()
