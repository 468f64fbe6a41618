"""Bringing one switch's tables to the desired ones, by differences.

One batch is in flight at a time. Changes made meanwhile merge into the next, so a slow switch
gets fewer messages instead of a longer queue. The newest go first, so that a few do not wait
behind many.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import islice, repeat
from typing import Generic, TypeVar

from isn_controller.southbound.openflow.groups import GroupTable
from isn_controller.southbound.openflow.rules import (
    ROUTE_PRIORITY,
    UNKNOWN_COOKIE,
    UNKNOWN_GROUP,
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

MAX_BATCH_RULES = 2048
_Key = TypeVar("_Key")


class Difference(Generic[_Key]):
    """Rules of one kind. Each goes by its match, and what it does is a number."""

    def __init__(self, held: dict[_Key, int]) -> None:
        self.held = dict(held)
        self.desired: dict[_Key, int] = {}
        self.refused: dict[_Key, str] = {}
        #: Those that may differ, and those in the batch that is in flight.
        self.dirty: dict[_Key, None] = {}
        self.sent: set[_Key] = set()
        #: While the tables are being read: those that were written meanwhile.
        self._written: set[_Key] | None = None

    def want(self, keys: list[_Key], values: list[int]) -> None:
        self.desired.update(zip(keys, values, strict=True))
        if self.held.keys().isdisjoint(keys):
            self._touch(keys)
            return
        for key, value in zip(keys, values, strict=True):
            self.refused.pop(key, None)
            if value == self.held.get(key) and key not in self.sent:
                self.dirty.pop(key, None)
            else:
                self.dirty[key] = None

    def drop(self, keys: list[_Key]) -> list[int | None]:
        """Desire the absence of rules, and return what was desired of them."""
        self._touch(keys)
        return list(map(self.desired.pop, keys, repeat(None)))

    def drop_strangers(self) -> None:
        self.dirty.update(dict.fromkeys((self.held.keys() | self.sent) - self.desired.keys()))

    def is_settled(self, keys: Collection[_Key]) -> bool:
        """Tell whether the switch has answered about all of these."""
        return self.dirty.keys().isdisjoint(keys) and (not self.sent or self.sent.isdisjoint(keys))

    def holds(self, keys: Collection[_Key]) -> bool:
        return self.is_settled(keys) and (not self.refused or self.refused.keys().isdisjoint(keys))

    def next_changes(self) -> tuple[dict[_Key, int], list[_Key]]:
        """Return the rules to add, and those to delete."""
        added, deleted = {}, []
        for key in list(islice(reversed(self.dirty), MAX_BATCH_RULES)):
            del self.dirty[key]
            value = self.desired.get(key)
            if value is None:
                if key in self.held:
                    deleted.append(key)
            elif value != self.held.get(key):
                added[key] = value
        if not self.dirty:
            self.dirty = {}  # a dict never shrinks, and is slow to search backwards once emptied
        self.sent = {*added, *deleted}
        if self._written is not None:
            self._written |= self.sent
        return added, deleted

    def confirm(
        self, added: dict[_Key, int], deleted: list[_Key], refused: dict[_Key, str], unknown: int
    ) -> None:
        self.sent = set()
        for key in deleted:
            del self.held[key]
        self.held.update(added)
        for key, cause in refused.items():
            self.held[key] = unknown  # an earlier rule may be there, or may not
            if self.desired.get(key) == added[key]:
                self.refused[key] = cause

    def begin_audit(self) -> None:
        self._written = set(self.sent)

    def end_audit(self, found: dict[_Key, int]) -> int:
        """Believe the switch, except about rules written since. Return how many surprised."""
        written, self._written = self._written or set(), None
        if found == self.held:
            return 0
        differing = {key for key, _ in found.items() ^ self.held.items()} - written
        differing -= self.refused.keys()
        for key in differing:
            if key in found:
                self.held[key] = found[key]
            else:
                del self.held[key]
        self.dirty.update(dict.fromkeys(differing))
        return len(differing)

    def retry_refused(self) -> None:
        self._touch(list(self.refused))

    def _touch(self, keys: list[_Key]) -> None:
        self.dirty.update(dict.fromkeys(keys))
        for key in keys if self.refused else ():
            self.refused.pop(key, None)


class TableSync:
    """The desired and the confirmed tables of one connection to a switch."""

    def __init__(self, tables: Tables) -> None:
        """Start from what the switch holds."""
        self.rules = Difference(tables.rules)
        self.pins = Difference(tables.pins)
        self.groups = GroupTable(tables)
        self.rules.drop_strangers()
        #: Whether it may hold pins that are yet to be claimed. They stay until disowned.
        self.inherits = bool(tables.pins)
        self.actions: dict[Match, RuleAction] = {}
        self._written_groups: set[int] | None = None
        self._in_flight: Batch | None = None

    @property
    def rule_count(self) -> int:
        """How many of our rules the switch has confirmed."""
        held = len(self.rules.held) + len(self.pins.held)
        return held - len(self.rules.refused) - len(self.pins.refused)

    @property
    def has_routes(self) -> bool:
        return any(match.priority == ROUTE_PRIORITY for match in self.rules.held)

    def want(self, match: Match, action: Action | None) -> None:
        """Desire a rule, or with None its absence."""
        if isinstance(old := self.actions.pop(match, None), ToGroup):
            self.groups.use(old.id, -1)
        if action is None:
            self.rules.drop([match])
            return
        if isinstance(action, Select | Failover):
            action = ToGroup(self.groups.id_of(action))
            self.groups.use(action.id, 1)
        self.actions[match] = action
        self.rules.want([match], [cookie(action)])

    def pin(self, keys: list[bytes], groups: list[int]) -> None:
        self._count_users(map(self.pins.desired.get, keys), -1)
        self._count_users(groups, 1)
        self.pins.want(keys, groups)

    def unpin(self, keys: list[bytes]) -> None:
        self._count_users(self.pins.drop(keys), -1)

    def forget_pins(self) -> None:
        """Keep the pins as they are, until they are given again or disowned."""
        self._count_users(self.pins.desired.values(), -1)
        self.inherits = bool(self.pins.held or self.pins.sent)
        self.pins.desired = {}
        self.pins.refused = {}

    def disown_inherited(self) -> None:
        self.pins.drop_strangers()
        self.inherits = False

    def begin_audit(self) -> bool:
        """Tell whether the tables may be read now. Writing goes on meanwhile."""
        if self._written_groups is not None:
            return False
        self.rules.begin_audit()
        self.pins.begin_audit()
        self._written_groups = set(self._groups_in_flight())
        return True

    def end_audit(self, tables: Tables) -> int:
        """Believe the switch's own tables, and return in how many places they surprised."""
        written, self._written_groups = self._written_groups, None
        if written is None:
            return 0
        rules = self.rules.end_audit(tables.rules) + self.pins.end_audit(tables.pins)
        return rules + self.groups.audit(tables, written)

    def next_batch(self) -> Batch | None:
        groups = self.groups
        may_sweep = groups.dirty and not self.inherits
        if self._in_flight or not (self.rules.dirty or self.pins.dirty or may_sweep):
            return None
        cookies, delete_rules = self.rules.next_changes()
        add_pins, delete_pins = self.pins.next_changes()
        add_rules = [(match, self.actions[match]) for match in cookies]
        used = {action.id for _, action in add_rules if isinstance(action, ToGroup)}
        used.update(add_pins.values())
        needed = dict.fromkeys(each for number in used for each in groups.needed_by(number))
        add_groups = [(n, groups.desired[n]) for n in needed if n not in groups.held]
        # Deleting a group deletes the rules that use it, so it waits until none can.
        is_last = may_sweep and not (self.rules.dirty or self.pins.dirty)
        unused, edited = groups.sweep() if is_last else ([], [])
        batch = Batch(add_groups, edited, delete_pins, add_rules, add_pins, delete_rules, unused)
        self._in_flight = batch if any(batch) else None
        if self._written_groups is not None:
            self._written_groups.update(self._groups_in_flight())
        return self._in_flight

    def confirm(self, refusals: Refusals) -> None:
        """Record the switch's answer to the batch in flight."""
        batch, groups = self._in_flight, self.groups
        if batch is None:
            return
        self._in_flight = None
        for number, entry in (*batch.add_groups, *batch.mend_groups):
            if number not in refusals.groups:
                groups.held[number] = entry
        for number in batch.delete_groups:
            del groups.held[number]
        groups.dirty |= bool(batch.add_groups)
        rules, pins = refusals.rules, refusals.pins
        if refusals.groups:  # a rule is taken even if its id names somebody else's group
            ids = {match: each.id for match, each in batch.add_rules if isinstance(each, ToGroup)}
            rules = rules | self._lacking_groups(ids, refusals)
            pins = pins | self._lacking_groups(batch.add_pins, refusals)
        cookies = {match: cookie(action) for match, action in batch.add_rules}
        self.rules.confirm(cookies, batch.delete_rules, rules, UNKNOWN_COOKIE)
        self.pins.confirm(batch.add_pins, batch.delete_pins, pins, UNKNOWN_GROUP)

    def _lacking_groups(self, ids: dict[_Key, int], refusals: Refusals) -> dict[_Key, str]:
        return {
            key: refusals.groups[each]
            for key, number in ids.items()
            for each in reversed(self.groups.needed_by(number))
            if each in refusals.groups
        }

    def _count_users(self, groups: Iterable[int | None], sign: int) -> None:
        for number, count in Counter(groups).items():
            if number is not None:
                self.groups.use(number, sign * count)

    def _groups_in_flight(self) -> Iterator[int]:
        if batch := self._in_flight:
            yield from (number for number, _ in (*batch.add_groups, *batch.mend_groups))
            yield from batch.delete_groups
