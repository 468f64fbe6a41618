"""Bringing one switch's tables to the desired ones, by differences.

One batch is in flight at a time. Changes made meanwhile merge into the next, so a slow switch
gets fewer messages instead of a longer queue.
"""

from collections import Counter

from isn_controller.control.rules import (
    Action,
    Batch,
    Group,
    Match,
    Refusals,
    cookie,
    group_id,
    groups_of,
)

MAX_BATCH_RULES = 4096
_UNKNOWN_COOKIE = 0


class TableSync:
    """The desired and the confirmed tables of one connection to a switch."""

    def __init__(self, rules: dict[Match, int], groups: set[int], keep_pins_until: float) -> None:
        """Start from what the switch holds. Pins that nobody claims stay until the given time."""
        self.desired: dict[Match, Action] = {}
        self.refused: dict[Match, str] = {}
        self._rules, self._groups = dict(rules), set(groups)
        self._wanted_groups: Counter[Group] = Counter()
        self._dirty = dict.fromkeys(match for match in rules if not match.is_pin)
        self._inherited = [match for match in rules if match.is_pin]
        self._keep_until = keep_pins_until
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
            self._wanted_groups.update(groups_of(action))
        self.refused.pop(match, None)
        self._dirty[match] = None

    def holds(self, match: Match) -> bool:
        """Tell whether the switch has confirmed the desired rule, and nothing is on its way."""
        action = self.desired.get(match)
        if action is None or match in self._sent:
            return False
        return self._rules.get(match) == cookie(action)

    def next_batch(self, now: float) -> Batch | None:
        if self._in_flight:
            return None
        if self._inherited and now >= self._keep_until:
            self._dirty |= dict.fromkeys(self._inherited)
            self._inherited = []
        batch = Batch([], [], [], [])
        while self._dirty and len(self._sent) < MAX_BATCH_RULES:
            match, _ = self._dirty.popitem()
            action = self.desired.get(match)
            if action is None and match in self._rules:
                batch.delete_rules.append(match)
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
            batch.delete_groups.extend(self._groups - set(map(group_id, self._wanted_groups)))
        self._in_flight = batch if any(batch) else None
        return self._in_flight

    def confirm(self, refusals: Refusals) -> None:
        """Record the switch's answer to the batch in flight."""
        batch, self._in_flight = self._in_flight, None
        if batch is None:
            return
        self._sent.clear()
        self._groups.update(group_id(g) for g in batch.add_groups if g not in refusals.groups)
        self._groups.difference_update(batch.delete_groups)
        self._groups_dirty |= bool(batch.add_groups)
        for match in batch.delete_rules:
            del self._rules[match]
        for match, action in batch.add_rules:
            if match not in refusals.rules:
                self._rules[match] = cookie(action)
                continue
            if match in self._rules:
                self._rules[match] = _UNKNOWN_COOKIE
            if self.desired.get(match) == action:
                causes = (refusals.groups.get(group) for group in groups_of(action))
                self.refused[match] = next(filter(None, causes), refusals.rules[match])

    def retry_refused(self) -> None:
        self._dirty |= dict.fromkeys(self.refused)
        self.refused.clear()
