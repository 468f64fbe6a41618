"""One switch's groups: an id for each, and how many desired rules need it.

A group's first choice of id is a digest of what it does, so that a new controller finds its groups
where it would have put them. Ids have only 28 free bits, so digests collide. A group whose id is
taken gets the next free one.
"""

from collections import Counter

from isn_controller.southbound.openflow.rules import (
    OWNER_GROUP,
    OWNER_GROUP_MASK,
    Failover,
    Group,
    GroupEntry,
    Tables,
    cookie,
)

_FREE_BITS = ~OWNER_GROUP_MASK & 0xFFFFFFFF


class GroupTable:
    def __init__(self, tables: Tables) -> None:
        #: By id: what the switch holds, and what it should.
        self.held = dict(tables.groups)
        self.desired: dict[int, GroupEntry] = {}
        #: Whether some group may have to be deleted or mended.
        self.dirty = True
        self._foreign = tables.foreign_groups
        self._ids: dict[Group, int] = {}
        self._users: Counter[int] = Counter()

    def use(self, number: int, count: int) -> None:
        """So many more rules need a group; or, with a negative count, fewer."""
        for each in self.needed_by(number):
            self._users[each] += count
            if not self._users[each]:
                del self._users[each]
                self.dirty = True

    def needed_by(self, number: int) -> tuple[int, ...]:
        """Return the ids that a rule needs in order to use a group, in the order to add them."""
        ecmp_id = self.desired[number].ecmp_id
        return (ecmp_id, number) if ecmp_id else (number,)

    def sweep(self) -> tuple[list[int], list[tuple[int, GroupEntry]]]:
        """Forget the groups that no rule needs. Return those to delete, and those to mend."""
        self.dirty = False
        for number in self.desired.keys() - self._users.keys():
            del self._ids[self.desired.pop(number).group]
        unused = list(self.held.keys() - self.desired.keys())
        edited = [
            (n, entry) for n, entry in self.desired.items() if self.held.get(n, entry) != entry
        ]
        return unused, edited

    def audit(self, tables: Tables, written: set[int]) -> int:
        """Believe the switch, except about groups written since. Return how many differed."""
        self._foreign = tables.foreign_groups - self.desired.keys()
        found = tables.groups | dict.fromkeys(tables.foreign_groups - self._foreign)
        differing = {number for number, _ in found.items() ^ self.held.items()} - written
        for number in differing:
            if number in found:
                self.held[number] = found[number]
            else:
                del self.held[number]
        self.dirty |= bool(differing)
        return len(differing)

    def id_of(self, group: Group) -> int:
        """A group that is not used before the next `sweep` is forgotten."""
        if number := self._ids.get(group):
            return number
        entry = GroupEntry(group, self.id_of(group.ecmp) if isinstance(group, Failover) else 0)
        number = OWNER_GROUP | cookie(group) & _FREE_BITS
        while (
            number in self.desired
            or number in self._foreign
            or self.held.get(number, entry) != entry
        ):
            number = OWNER_GROUP | (number + 1) & _FREE_BITS
        self._ids[group] = number
        self.desired[number] = entry
        return number
