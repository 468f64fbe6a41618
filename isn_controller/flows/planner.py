"""Which aggregates to plan, when, and in which thread.

A small table is planned whole. In a large one, the aggregates that have changed are planned
together with a sample of the others, which may make way; all the rest count as load. That is done
inside the step, so an admission or a repair costs the same whatever is held.

A large change is planned in another thread. So is the whole table, whenever a sample was not enough
to bring the busiest link to its bound. Small changes go on meanwhile, and a row that they touch
drops out of the large plan.
"""

import math
from collections.abc import Collection, Mapping
from concurrent.futures import Executor
from copy import copy

import numpy as np

from isn_controller.allocator.allocate import Background, PathPlanner
from isn_controller.allocator.graph import NO_LINK, UNLIMITED, UNPROGRAMMED, IndexArray, IntArray
from isn_controller.allocator.paths import plan_paths
from isn_controller.allocator.routes import rows_crossing
from isn_controller.flows.columns import Planning, Stale
from isn_controller.flows.intents import ALL_JOBS, DST, SRC, SRC_PORT
from isn_controller.flows.lane import Lane, Work
from isn_controller.flows.problem import Problem, Solution, join, pose, solve
from isn_controller.flows.rollout import pins_by_switch
from isn_controller.flows.table import FlowTable, Placed
from isn_controller.routing.network import Network

#: The size of a small table, and the most aggregates to plan inside a step.
MOST_IN_A_STEP = 4096
SAMPLE = 1024
#: A strategy is plain Python.
_STRATEGY_COST = 64
#: A large plan is posed and taken so many aggregates a step.
_SLICE = 8192
#: Planning the whole table for a better balance rests so many times as long as it works.
_REST = 9
_MOST_REST_SECONDS = 30.0
#: The allocator moves running flows of unequal weight for no smaller gain.
_WORTH_A_PLAN = 1.02


class Planner:
    def __init__(
        self,
        table: FlowTable,
        network: Network,
        strategy: PathPlanner,
        threads: Executor,
        observing: bool,
    ) -> None:
        self._table = table
        self._network = network
        self._strategy = strategy
        self.lane = Lane(threads)
        self.disabled: frozenset[str] = frozenset()
        #: When some aggregate that was refused may next be tried again.
        self.retry_at = math.inf
        self.wants_whole_plan = False
        self._unusable: Mapping[int, str] = {}
        room = network.fabric.rule_room
        self._budgeted = (room >= 0) & (room < UNLIMITED)
        #: By NIC. A controller that only observes shows queue pairs where they really are.
        self._programmed = (room[table.leaf_of_nics] != UNPROGRAMMED) & (not observing)
        self._small_plans = 0
        #: That of the last plan of the whole table, if nothing has changed since.
        self._whole_peak = math.inf
        self._wants_sample = False
        self._has_planned = False

    def set_disabled(self, jobs: Collection[str]) -> None:
        table = self._table
        changed = self.disabled ^ frozenset(jobs)
        self.disabled = frozenset(jobs)
        marks = table.jobs.marks(table.jobs.codes if ALL_JOBS in changed else changed)
        table.aggregates.planning[table.flows.aggregate[marks[table.flows.job_code]]] = Planning.DUE

    def set_unusable(self, switches: Mapping[int, str]) -> None:
        """By switch: why no flow of its hosts can be held to a path."""
        if changed := [switch for switch, _ in switches.items() ^ self._unusable.items()]:
            aggregates = self._table.aggregates
            nics = np.isin(self._table.leaf_of_nics, changed)
            below = nics[aggregates.header[:, SRC]] | nics[aggregates.header[:, DST]]
            aggregates.planning[below & (aggregates.members > 0)] = Planning.DUE
        self._unusable = switches

    def drop_dead_paths(self) -> IndexArray:
        """Return the subflows that crossed a link which is out of service."""
        aggregates, dead = self._table.aggregates, self._network.fabric.graph.capacity_bps == 0
        if len(rows := rows_crossing(aggregates.path, dead)):
            self._table.drop_paths(rows)
        return rows

    def links_changed(self, some_returned: bool) -> None:
        aggregates, dead = self._table.aggregates, self._network.fabric.graph.capacity_bps == 0
        aggregates.planning[rows_crossing(aggregates.home, dead)] = Planning.DUE
        pathless = np.flatnonzero((aggregates.path[:, 0] == NO_LINK) & (aggregates.members > 0))
        aggregates.steer_again_at[pathless] = 0  # another path may do better
        aggregates.planning[pathless[aggregates.planning[pathless] == Planning.DONE]] = Planning.DUE
        self.wants_whole_plan |= some_returned

    def step(self, now: float, more_to_come: bool) -> bool:
        """Tell whether any plan was taken. `more_to_come`: a large change is still arriving."""
        table, aggregates = self._table, self._table.aggregates
        self._has_planned = False
        self._retry(now)
        table.reweigh()
        self.lane.go_on(now)
        due = np.flatnonzero(aggregates.planning == Planning.DUE)
        is_small = table.count <= MOST_IN_A_STEP and self._strategy is plan_paths
        if (
            len(due)
            or table.has_shrunk
            or self._wants_sample
            or (is_small and self.wants_whole_plan)
        ):
            self._plan_at_once(due, now)
        if not self.lane.is_busy:
            deferred = np.flatnonzero(aggregates.planning == Planning.DEFERRED)
            if more_to_come and not aggregates.state[deferred].any():
                return self._has_planned  # only new flows may wait for the rest
            if len(deferred):
                self.lane.start(self._plan_at_length(self._with_company(deferred), now), now)
            elif self.wants_whole_plan and self.lane.has_rested(now, _REST, _MOST_REST_SECONDS):
                self.lane.start(self._plan_at_length(np.flatnonzero(aggregates.members), now), now)
        return self._has_planned

    def _retry(self, now: float) -> None:
        if now < self.retry_at:
            return
        aggregates = self._table.aggregates
        self.retry_at = math.inf
        for times in (aggregates.refused_until, aggregates.steer_again_at):
            due = (times > 0) & (times <= now)
            aggregates.planning[due] = Planning.DUE
            times[due] = 0
            self.retry_at = min(self.retry_at, times.min(initial=math.inf, where=times > 0))

    def _plan_at_once(self, due: IndexArray, now: float) -> None:
        table = self._table
        table.has_shrunk = self._wants_sample = False
        self._small_plans += 1
        self._whole_peak = math.inf
        self._has_planned = True
        if len(due) > MOST_IN_A_STEP and (is_new := table.aggregates.state[due] == 0).any():
            # Hosts wait for new flows, which happen to have come with a large change.
            table.aggregates.planning[due[~is_new]] = Planning.DEFERRED
            due = due[is_new]
        rows = self._with_company(due) if len(due) <= MOST_IN_A_STEP else due
        cost = len(rows) * (1 if self._strategy is plan_paths else _STRATEGY_COST)
        # Two plans at once could each take the same room for rules.
        must_wait = self.lane.is_busy and (self._budgeted.any() or self._strategy is not plan_paths)
        if cost > MOST_IN_A_STEP or must_wait:
            table.aggregates.planning[due] = Planning.DEFERRED
            self.wants_whole_plan |= not len(due)
            return
        is_whole = self._begin(rows)
        if len(rows):
            problem = pose(table, rows, self.disabled, self._unusable, self._programmed, now)
            solution = solve(
                problem, self._network.fabric, *self._surroundings(rows, is_whole), self._strategy
            )
            self._take(problem, solution, np.arange(len(rows)), Stale.SMALL_PLAN)
            self._judge(solution, is_whole)

    def _plan_at_length(self, rows: IndexArray, now: float) -> Work[None]:
        table, aggregates = self._table, self._table.aggregates
        is_whole = self._begin(rows)
        surroundings = self._surroundings(rows, is_whole)
        aggregates.planning[rows] = Planning.UNDER_WAY
        small_plans = self._small_plans
        parts = []
        for start in range(0, max(len(rows), 1), _SLICE):
            yield None
            part = rows[start : start + _SLICE]
            part = part[aggregates.planning[part] == Planning.UNDER_WAY]
            parts.append(pose(table, part, self.disabled, self._unusable, self._programmed, now))
        fabric = copy(self._network.fabric)

        def work() -> tuple[Problem, Solution]:
            problem = join(parts)
            return problem, solve(problem, fabric, *surroundings, self._strategy)

        problem, solution = yield from self.lane.in_thread(work)
        for start in range(0, len(problem.rows), _SLICE):
            places = np.arange(start, min(start + _SLICE, len(problem.rows)))
            places = places[aggregates.planning[problem.rows[places]] == Planning.UNDER_WAY]
            self._take(problem, solution, places, Stale.LARGE_PLAN)
            if fabric.graph is not self._network.fabric.graph:
                self.drop_dead_paths()
                self.links_changed(some_returned=True)
            yield None
        self._judge(solution, is_whole)
        if is_whole:  # one plan's effort is bounded, so another follows for as long as they gain
            has_gained = solution.peak * _WORTH_A_PLAN < self._whole_peak
            self.wants_whole_plan |= has_gained and _could_gain(solution)
            self._whole_peak = solution.peak
        # Plans that were made side by side knew nothing of each other. A sample shows the result.
        self._wants_sample = self._small_plans != small_plans

    def _with_company(self, rows: IndexArray) -> IndexArray:
        """Add the aggregates that these are to be planned with."""
        flows, aggregates = self._table.flows, self._table.aggregates
        if self._strategy is not plan_paths:
            return np.flatnonzero(aggregates.members)
        is_small = self._table.count <= MOST_IN_A_STEP or self._table.count <= 2 * len(rows)
        if is_small and not self.lane.is_busy:
            return np.flatnonzero(aggregates.members)
        company = [rows]
        # A job's phases take turns, so its flows cannot count as load for one another.
        lead = aggregates.lead[rows]
        if len(jobs := flows.job_code[lead[flows.phase[lead] > 0]]):
            company.append(flows.aggregate[np.isin(flows.job_code, jobs)])
        if not self.lane.is_busy:
            sample = np.random.default_rng(self._small_plans).integers(len(aggregates), size=SAMPLE)
            is_plain = (aggregates.home[sample, 0] != NO_LINK) & ~aggregates.contingent[sample]
            is_plain &= flows.phase[aggregates.lead[sample]] == 0
            company.append(sample[is_plain & (aggregates.planning[sample] == Planning.DONE)])
        return np.unique(np.concatenate(company))

    def _begin(self, rows: IndexArray) -> bool:
        """Tell whether these are all aggregates."""
        aggregates = self._table.aggregates
        is_whole = bool(aggregates.members[rows].sum() == self._table.count)
        if is_whole:
            self.wants_whole_plan = False
        elif (aggregates.header[rows, SRC_PORT:] == 0).any():  # such a pin overrules steering
            self.wants_whole_plan |= bool(aggregates.steered.any())
        return is_whole

    def _surroundings(self, rows: IndexArray, is_whole: bool) -> tuple[IntArray, Background | None]:
        """Return the room for rules that these aggregates have, and the load of all others."""
        table, fabric = self._table, self._network.fabric
        if is_whole:
            return fabric.rule_room, None
        aggregates, room = table.aggregates, fabric.rule_room.copy()
        if self._budgeted.any():
            others = aggregates.live.copy()
            others[rows] = False
            pinned = pins_by_switch(fabric.graph, aggregates.pin_link[others])
            coming = 2 * np.count_nonzero(aggregates.stale[others])
            room[self._budgeted] = np.maximum(room - pinned - coming, 0)[self._budgeted]
        all_ports = bool((aggregates.header[rows, SRC_PORT] == 0).any())
        return room, table.loads.without(rows, fabric.graph, all_ports)

    def _take(self, problem: Problem, solution: Solution, places: IndexArray, stale: Stale) -> None:
        rows = problem.rows[places]
        splits = {int(problem.rows[place]): split for place, split in solution.splits.items()}
        self._table.place(
            rows, Placed._make(each[places] for each in solution.placed), splits, stale
        )
        self._has_planned = True

    def _judge(self, solution: Solution, is_whole: bool) -> None:
        if not is_whole:
            is_contingent = bool(self._table.aggregates.contingent.any())
            self.wants_whole_plan |= _could_gain(solution) or is_contingent


def _could_gain(solution: Solution) -> bool:
    return solution.peak > solution.lower_bound * _WORTH_A_PLAN
