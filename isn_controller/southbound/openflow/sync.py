"""Bringing one switch's tables to the desired ones, by differences.

One batch is in flight at a time. Changes made meanwhile merge into the next, so a slow switch
gets fewer messages instead of a longer queue.
"""

from isn_controller.southbound.openflow.groups import GroupTable
from isn_controller.southbound.openflow.rules import (
    ROUTE_PRIORITY,
    UNKNOWN_COOKIE,
    Action,
    Batch,
    Failover,
    Match,
    Refusals,
    RuleAction,
    Select,
    Tables,
    ToGroup,
    cookie,
)

MAX_BATCH_RULES = 4096


class TableSync:
    """The desired and the confirmed tables of one connection to a switch."""

    def __init__(self, tables: Tables) -> None:
        """Start from what the switch holds. Pins that nobody claims stay until disowned."""
        rules = tables.rules
        self.desired: dict[Match, RuleAction] = {}
        self.refused: dict[Match, str] = {}
        self.groups = GroupTable(tables)
        self._rules = dict(rules)
        self._dirty = dict.fromkeys(match for match in rules if not match.is_pin)
        self._inherited = {match for match in rules if match.is_pin}
        #: While the tables are being read: the rules and groups that were written meanwhile.
        self._written: tuple[set[Match], set[int]] | None = None
        self._in_flight: Batch | None = None
        self._sent: set[Match] = set()

    @property
    def rule_count(self) -> int:
        """How many of our rules the switch has confirmed."""
        return len(self._rules)

    @property
    def has_routes(self) -> bool:
        return any(match.priority == ROUTE_PRIORITY for match in self._rules)

    def want(self, match: Match, action: Action | None) -> None:
        """Desire a rule, or with None its absence."""
        old = self.desired.pop(match, None)
        if isinstance(action, Select | Failover):
            self.desired[match] = ToGroup(self.groups.take(action))
        elif action is not None:
            self.desired[match] = action
        if isinstance(old, ToGroup):
            self.groups.give_back(old.id)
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
        self._written = set(), set()
        self._note_written()
        return True

    def end_audit(self, tables: Tables) -> int:
        """Believe the switch's own tables, and return in how many places they surprised."""
        if self._written is None:
            return 0
        written_rules, written_groups = self._written
        self._written = None
        rules = {match for match, _ in tables.rules.items() ^ self._rules.items()} - written_rules
        for match in rules:
            if match in tables.rules:
                self._rules[match] = tables.rules[match]
            else:
                del self._rules[match]
        self._dirty |= dict.fromkeys(rules)
        return len(rules) + self.groups.audit(tables, written_groups)

    def next_batch(self) -> Batch | None:
        groups = self.groups
        if self._in_flight or not (self._dirty or groups.dirty):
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
        needed = dict.fromkeys(number for action in actions for number in self._groups_of(action))
        batch.add_groups.extend((n, groups.desired[n]) for n in needed if n not in groups.held)
        # Deleting a group deletes the rules that use it, so it waits until none can.
        if groups.dirty and not self._dirty and not self._inherited:
            unused, edited = groups.sweep()
            batch.delete_groups.extend(unused)
            batch.mend_groups.extend(edited)
        self._in_flight = batch if any(batch) else None
        self._note_written()
        return self._in_flight

    def confirm(self, refusals: Refusals) -> None:
        """Record the switch's answer to the batch in flight."""
        batch, groups = self._in_flight, self.groups
        if batch is None:
            return
        self._in_flight = None
        self._sent.clear()
        for number, entry in (*batch.add_groups, *batch.mend_groups):
            if number not in refusals.groups:
                groups.held[number] = entry
        for number in batch.delete_groups:
            del groups.held[number]
        groups.dirty |= bool(batch.add_groups)
        for match in (*batch.delete_pins, *batch.delete_routes):
            del self._rules[match]
        for match, action in batch.add_rules:
            cause = refusals.rules.get(match)
            if refusals.groups:  # a rule is taken even if its id names somebody else's group
                causes = (refusals.groups.get(number) for number in self._groups_of(action))
                cause = next(filter(None, causes), cause)
            if not cause:
                self._rules[match] = cookie(action)
                continue
            if match in self._rules or match not in refusals.rules:
                self._rules[match] = UNKNOWN_COOKIE
            if self.desired.get(match) == action:
                self.refused[match] = cause

    def retry_refused(self) -> None:
        self._dirty |= dict.fromkeys(self.refused)
        self.refused.clear()

    def _groups_of(self, action: RuleAction) -> tuple[int, ...]:
        return self.groups.needed_by(action.id) if isinstance(action, ToGroup) else ()

    def _note_written(self) -> None:
        if self._written and (batch := self._in_flight):
            rules, groups = self._written
            rules.update(self._sent)
            groups.update(number for number, _ in (*batch.add_groups, *batch.mend_groups))
            groups.update(batch.delete_groups)
