"""From who sends how much to whom, to patterns. Each is taken out of what the last one left."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from statistics import fmean

from isn_controller.errors import counted, some
from isn_tools.profile.profile import Pattern

Pair = tuple[str, str]
Graph = dict[str, set[str]]

#: Less than this part of a host's traffic is chatter, and less of a job's is not worth a pattern.
_FAINT, _LEAST_PART = 0.05, 0.02
#: Amounts within this factor are alike.
_ALIKE = 1.25
_FULL_MESH, _MOST_RINGS = 0.8, 8


@dataclass
class Shapes:
    hosts: int = 0
    #: What one host sends in each pattern, in the traffic's own unit; the largest first.
    amounts: dict[Pattern, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def find_shapes(traffic: Mapping[Pair, float]) -> Shapes:
    """`traffic` is by sending and receiving host. What fits no pattern is only noted."""
    between = {pair: amount for pair, amount in traffic.items() if amount and pair[0] != pair[1]}
    if not between:
        return Shapes()
    sieve = _Sieve(between)
    sieve.take_meshes()
    sieve.take_incasts()
    # A heavy pattern may hide a light one.
    for part in (0.0, 0.3, 0.0):
        sieve.take_lines(part)
    return sieve.result(sum(between.values()))


class _Sieve:
    def __init__(self, traffic: dict[Pair, float]) -> None:
        self._sent = _totals(traffic)[0]
        most = max(self._sent.values())
        self._left = {p: a for p, a in traffic.items() if self._sent[p[0]] > _LEAST_PART * most}
        self._drop_faint()
        received = _totals(self._left)[1]
        self._hosts = {src for src, _ in self._left}
        least = _FAINT * min(most, max(received.values()))
        self._hosts |= {host for host, amount in received.items() if amount > least}
        self._left = {pair: a for pair, a in self._left.items() if pair[1] in self._hosts}
        self._taken: dict[Pattern, float] = defaultdict(float)
        self._members: dict[Pattern, Graph] = defaultdict(lambda: defaultdict(set))
        self._notes: dict[Pattern, dict[str, None]] = defaultdict(dict)
        self._roots: set[str] = set()

    def take_meshes(self) -> None:
        mutual = _mutual(self._left)
        in_triangles = [
            (a, b) for a in mutual for b in mutual[a] if not mutual[a].isdisjoint(mutual[b])
        ]
        for group, pairs in _groups(in_triangles):
            if len(pairs) < _FULL_MESH * len(group) * (len(group) - 1):
                continue
            amounts = sorted(self._left[pair] for pair in pairs)
            least, low = amounts[len(amounts) // 20], amounts[len(amounts) // 4]
            # Other patterns raise a few pairs above the rest. An uneven exchange spreads them all.
            limit = max(low * _ALIKE, low + 6 * (low - least))
            level = fmean(amount for amount in amounts if amount <= limit)
            self._take(Pattern.ALL_TO_ALL, pairs, level, limit)
            if len(group) == 3:
                self._note(Pattern.ALL_TO_ALL, "On 3 hosts, rings in both directions look alike.")
        self._drop_faint()

    def take_incasts(self) -> None:
        """The other patterns give a host as much as they take from it."""
        sent, received = _totals(self._left)
        unreturned: dict[str, dict[Pair, float]] = defaultdict(dict)
        for (src, dst), amount in self._left.items():
            if (excess := sent[src] - received[src]) > _FAINT * amount:
                unreturned[dst][src, dst] = min(excess, amount)
        for root, pairs in unreturned.items():
            if len(pairs) > 1 and received[root] - sent[root] > 0.7 * sum(pairs.values()):
                self._roots.add(root)
                for pair, amount in pairs.items():
                    self._take(Pattern.INCAST, [pair], amount, amount * _ALIKE)
        self._drop_faint()

    def take_lines(self, part: float) -> None:
        """Take rings and pipelines, among pairs with this part of their sender's heaviest."""
        heaviest: dict[str, float] = defaultdict(float)
        for (src, _), amount in self._left.items():
            heaviest[src] = max(heaviest[src], amount)
        heavy = [pair for pair, amount in self._left.items() if amount >= part * heaviest[pair[0]]]
        for group, pairs in _groups(heavy):
            if len(group) == 2:
                self._take_couple(pairs)
                continue
            self._take_two_way(group, pairs)
            for rest, others in _groups([pair for pair in pairs if pair in self._left]):
                self._take_one_way(rest, others)
        self._drop_faint()

    def _take_couple(self, pairs: list[Pair]) -> None:
        if len(pairs) == 2:
            pattern, like = Pattern.RING, "a ring, an all-to-all and a pipeline"
        else:
            pattern, like = Pattern.INCAST, "an incast and a pipeline's forward pass"
            self._roots.add(pairs[0][1])
        self._take(pattern, pairs)
        self._note(pattern, f"Between 2 hosts, {like} look alike; correct the pattern if need be.")

    def _take_two_way(self, group: set[str], pairs: list[Pair]) -> None:
        mutual = _mutual(pairs)
        lines = list(_groups([(a, b) for a in mutual for b in mutual[a]]))
        if mutual.keys() != group or any(len(both) != 2 * len(line) - 2 for line, both in lines):
            return
        hub = max(mutual, key=lambda host: len(mutual[host]))
        if len(mutual[hub]) == len(group) - 1 > 2:
            self._roots.add(hub)
            self._take(Pattern.INCAST, [(host, hub) for host in mutual[hub]])
            self._note(Pattern.INCAST, f"{hub} sends to all in return, as a parameter server does.")
        elif len(mutual[hub]) <= 2 and len({len(line) for line, _ in lines}) == 1:
            for a, b in (pair for _, both in lines for pair in both if pair[0] < pair[1]):
                level = min(self._left[a, b], self._left[b, a])
                self._take(Pattern.PIPELINE, [(a, b), (b, a)], level, level * _ALIKE)
            like = {2: "a ring", 3: "an incast to the middle host, with replies"}
            if (stages := len(lines[0][0])) in like:
                text = f"A pipeline of {stages} hosts looks like {like[stages]}."
                self._note(Pattern.PIPELINE, text)

    def _take_one_way(self, group: set[str], pairs: list[Pair]) -> None:
        sent, received = _totals({pair: self._left[pair] for pair in pairs})
        fan, mutual = max(Counter(src for src, _ in pairs).values()), _mutual(pairs)
        all_mutual = sum(map(len, mutual.values())) == len(pairs)
        if len(pairs) == len(sent) == len(received) == len(group) - 1 > 1:
            self._take(Pattern.PIPELINE, pairs)
            self._note(Pattern.PIPELINE, "The pipeline sends more one way than the other.")
        elif fan <= (2 if all_mutual else _MOST_RINGS) and all(
            max(sent[host], received[host]) <= 1.5 * min(sent[host], received[host])
            for host in group
        ):
            self._take(Pattern.RING, pairs)
            if all_mutual:
                self._note(Pattern.RING, "Rings run both ways, as an interleaved pipeline does.")
            elif fan > 1:
                self._note(Pattern.RING, "Several rings pass through a host; they are added up.")

    def _take(
        self, pattern: Pattern, pairs: Iterable[Pair], level: float = 0, limit: float = float("inf")
    ) -> None:
        """Take all that each pair has left, or `level` of it where that is over the limit."""
        for pair in pairs:
            if (amount := self._left.pop(pair)) > limit:
                self._left[pair], amount = amount - level, level
            self._taken[pattern] += amount
            self._members[pattern][pair[0]].add(pair[1])

    def _note(self, pattern: Pattern, text: str) -> None:
        self._notes[pattern][text] = None

    def _drop_faint(self) -> None:
        """A pair is faint if its sender's pairs would come to little, were they all like it."""
        fans = Counter(src for src, _ in self._left)
        self._left = {
            pair: amount
            for pair, amount in self._left.items()
            if amount * fans[pair[0]] >= _FAINT * self._sent[pair[0]]
        }

    def result(self, total: float) -> Shapes:
        shapes, explained = Shapes(len(self._hosts)), 0.0
        for pattern, amount in sorted(self._taken.items(), key=lambda item: -item[1]):
            if amount < _LEAST_PART * total:
                continue
            explained += amount
            members = self._members[pattern]
            groups = [group for group, _ in _groups([(a, b) for a in members for b in members[a]])]
            hosts = sum(map(len, groups))
            senders = hosts - len(groups) if pattern is Pattern.PIPELINE else len(members)
            shapes.amounts[pattern] = amount / senders
            if pattern is Pattern.INCAST:
                shapes.notes.append(f"The incast goes to {some(sorted(self._roots))}.")
            if len(groups) > 1 or hosts < shapes.hosts:
                shapes.notes.append(
                    f"The {pattern.value} is in {counted(len(groups), 'group')} of "
                    f"{hosts / len(groups):.3g} hosts; a profile takes it to span all hosts."
                )
            shapes.notes += self._notes[pattern]
        if explained < total / 3:
            return Shapes(shapes.hosts, {}, ["The traffic fits none of the four patterns."])
        if (rest := 1 - explained / total) >= _LEAST_PART:
            shapes.notes.append(f"{rest:.0%} of the traffic fits no pattern, and is left out.")
        return shapes


def _totals(traffic: Mapping[Pair, float]) -> tuple[dict[str, float], dict[str, float]]:
    """Return what each host sends, and what each receives."""
    sent, received = defaultdict[str, float](float), defaultdict[str, float](float)
    for (src, dst), amount in traffic.items():
        sent[src] += amount
        received[dst] += amount
    return sent, received


def _mutual(pairs: Iterable[Pair]) -> Graph:
    """Return each host's peers that it both sends to and hears from."""
    graph, known = defaultdict[str, set[str]](set), set(pairs)
    for src, dst in sorted(known):
        if (dst, src) in known:
            graph[src].add(dst)
    return dict(graph)


def _groups(pairs: list[Pair]) -> Iterator[tuple[set[str], list[Pair]]]:
    """Yield each set of hosts that the pairs connect, with its pairs."""
    peers, own = defaultdict[str, set[str]](set), defaultdict[str, list[Pair]](list)
    for src, dst in pairs:
        peers[src].add(dst)
        peers[dst].add(src)
        own[src].append((src, dst))
    while peers:
        group, edge = set[str](), {next(iter(peers))}
        while edge:
            group |= edge
            edge = {peer for host in edge for peer in peers.pop(host)} - group
        yield group, [pair for host in sorted(group) for pair in own[host]]
