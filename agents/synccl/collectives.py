"""Choosing an algorithm for each collective, and running it. Call these inside an operation."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache

import numpy as np

from synccl import averaging
from synccl.algorithms.direct import exchange
from synccl.algorithms.doubling import agree
from synccl.algorithms.flat import Call, Flat, all_reduce_call
from synccl.algorithms.hierarchy import Hierarchy
from synccl.arrays import Array, type_name
from synccl.cost import Choice, CostModel
from synccl.errors import ranks_text
from synccl.fitting import Fitting
from synccl.islands import interface
from synccl.islands.choice import NONE, library_of
from synccl.joining import group_islands, join_island
from synccl.net import native
from synccl.net.group import Group
from synccl.net.schedule import Schedule
from synccl.net.steps import Steps
from synccl.net.wire import Kind, Pattern
from synccl.reductions import reduction
from synccl.staging import DeviceBuffer, copy, fetch

_PATTERNS = {
    Kind.ALL_TO_ALL: Pattern.ALL_TO_ALL,
    Kind.GATHER: Pattern.GATHER,
    Kind.SCATTER: Pattern.SCATTER,
}
_ANY = reduction("or", np.dtype(bool))
#: Doubling is the quickest up to this size, unless a library has links of its own.
_SMALL_BYTES = 8 << 10
_ON_THE_NETWORK = {"", NONE, "gloo"}


def _may_use_islands(group: Group) -> bool:
    """On a single host Gloo has only TCP, as SynCCL has, and a noisy trial must not choose it."""
    if group.algorithm != "auto":
        return group.algorithm == "islands"
    hosts = {nics[0][0] for nics in group.collectives.peers}
    return len(hosts) > 1 or len(set(group.islands)) > 1 or library_of(group.islands[0]) != "gloo"


class Collectives:
    def __init__(self, steps: Steps, group: Group) -> None:
        size = len(group.ring)
        #: How many collectives each algorithm has served.
        self.algorithms: Counter[str] = Counter()
        #: Until `prepare`, there is neither.
        self.hierarchy: Hierarchy | None = None
        self.model: CostModel | None = None
        self._steps = steps
        self._group = group
        self._everyone = range(size)
        self._agreement = cache(self._write_agreement)
        self._flat = Flat(steps, group.ring, group.computes_alike)
        names = group.islands if _may_use_islands(group) else [NONE] * size
        self._islands = group_islands(names, group.ring)
        libraries = {library_of(name) for name in set(names)}
        self._doubles_small = group.algorithm == "auto" and libraries <= _ON_THE_NETWORK

    def prepare(self) -> None:
        """Start the island's library, and measure the cost model."""
        steps, group = self._steps, self._group
        steps.announcing = False
        library = library_of(group.islands[steps.rank])
        island = join_island(steps, self._islands, library, group.address)
        self.hierarchy = Hierarchy(steps, self._islands, island)
        model = CostModel("ring")
        if len(self._everyone) > 1:
            fitting = Fitting(steps, self._flat, self.hierarchy)
            model = fitting.model(group.algorithm, group.chunk_kb << 10)
            steps.connections.isn.start()  # it reports this rank's time, even with no flow
        self._choose = lru_cache(1024)(model.choose)
        self.model = model
        steps.announcing = True

    def run(self, call: Call) -> None:
        if len(self._everyone) == 1:
            if call.out is not call.source:
                copy(call.source, call.out)
            return
        while not (choice := self._choice(call)):
            self.prepare()
        self.algorithms[choice.algorithm] += 1
        if choice.algorithm == "islands":
            self._agree_for_islands(call)
        if call.reduction and call.reduction.op == "average" and self._sum_may_overflow(call):
            self._large_average(choice, call)
        else:
            self._run(choice, call)

    def in_one_piece(self, call: Call) -> tuple[str, Schedule, list[Array]] | None:
        """Return the algorithm, schedule and buffers of a call that needs nothing else."""
        if len(self._everyone) == 1 or (call.reduction and call.reduction.op == "average"):
            return None
        choice = self._choice(call)
        if not choice or choice.algorithm == "islands":
            return None
        whole = self._flat.in_one_piece(choice.algorithm, call)
        return (choice.algorithm, *whole) if whole else None

    def exchange(
        self, kind: Kind, outgoing: Mapping[int, Array], incoming: Mapping[int, Array]
    ) -> None:
        schedule = Schedule(self._steps.rank)
        if kind is not Kind.ALL_TO_ALL:
            agree(schedule, self._everyone)
        self._steps.run(schedule, exchange(schedule, _PATTERNS[kind], outgoing, incoming))

    def barrier(self) -> None:
        self._steps.run(self._agreement(self._everyone))

    def explain(self, size_bytes: int) -> str:
        group = self._group
        if len(group.ring) == 1:
            lines = ["one rank: nothing is sent"]
        elif self.model:
            lines = [self.model.explain(size_bytes)]
        else:
            lines = ["not measured yet: this group does so in the first collective that needs it"]
        nics = len(group.collectives.peers[self._steps.rank])
        unit = "NICs" if nics > 1 else "NIC"
        lines.append(f"ring: {' '.join(map(str, group.ring))}, over {nics} {unit} a rank")
        lines += [
            f"island {group.islands[members[0]].rstrip(':')}: {ranks_text(members)}"
            for members in self._islands
            if len(members) > 1
        ]
        if not native.is_built():
            lines.append("Python moves the data; to have C do it, install again with a C compiler")
        return "\n".join(lines)

    def _write_agreement(self, ranks: Sequence[int]) -> Schedule:
        schedule = Schedule(self._steps.rank)
        agree(schedule, ranks)
        return schedule

    def _choice(self, call: Call) -> Choice | None:
        """None if that takes a model, and there is none yet."""
        if self.model:
            op = call.reduction.op if call.reduction else ""
            suits_type = type_name(call.source.dtype) in interface.TYPES
            suits_op = op in ("", "average", *interface.OPS)
            return self._choose(call.size_bytes, suits_type and suits_op)
        if self._doubles_small and call.size_bytes <= _SMALL_BYTES:
            return Choice("doubling")
        return None

    def _agree_for_islands(self, call: Call) -> None:
        """A vendor's library may hang or crash on ranks that disagree."""
        assert self.hierarchy
        # Only a rank whose result depends on all others' data learns that they agree with it.
        if call.root is not None or not len(call.source):
            self.barrier()
        else:
            self._steps.run(self._agreement(self.hierarchy.members))

    def _sum_may_overflow(self, call: Call) -> bool:
        """All ranks get the same answer."""
        if not len(call.source):
            return False
        ranks = len(self._everyone)
        answer = np.array([averaging.may_overflow(call.source, call.source.dtype, ranks)])
        self._flat.run("doubling", all_reduce_call(answer, _ANY))
        return bool(answer[0])

    def _large_average(self, choice: Choice, call: Call) -> None:
        assert call.reduction
        ranks = len(self._everyone)
        scaled = averaging.scaled_down(fetch(call.source).array(), ranks)
        scaled_sum = scaled if call.out is call.source else np.empty(len(call.out), scaled.dtype)
        plain_sum = call.reduction._replace(op="sum")
        self._run(choice, call._replace(out=scaled_sum, source=scaled, reduction=plain_sum))
        self._run(choice, call)
        if call.writes_out(self._steps.rank):
            result = fetch(call.out)
            averaging.mend(result.array(), scaled_sum, ranks)
            result.store()

    def _run(self, choice: Choice, call: Call) -> None:
        if choice.algorithm != "islands":
            self._flat.run(choice.algorithm, call)
            return
        assert self.hierarchy
        self.hierarchy.chunk_bytes = choice.chunk_bytes
        collective = getattr(self.hierarchy, call.kind.name.lower())
        options = [option for option in (call.reduction, call.root) if option is not None]
        on_device = [each.on_device() for each in call.buffers if isinstance(each, DeviceBuffer)]
        if len(on_device) == len(call.buffers) and all(map(self.hierarchy.island.owns, on_device)):
            collective(*on_device, *options)
            return
        chunks = [fetch(buffer) for buffer in call.buffers]
        collective(*(chunk.array() for chunk in chunks), *options)
        if call.writes_out(self._steps.rank):
            chunks[0].store()
