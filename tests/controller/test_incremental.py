"""What is kept up to date a change at a time, against the same worked out from nothing."""

import random
from concurrent.futures import Executor, Future

import numpy as np
import pytest

from isn_controller.allocator.allocate import allocate, routes_of
from isn_controller.allocator.graph import NO_LINK, opposite
from isn_controller.allocator.pacing import MIN_PACING_BPS
from isn_controller.allocator.rates import fair_rates
from isn_controller.flows import agents, enforcement, pages, planner, rates
from isn_controller.flows.agents import Report
from isn_controller.flows.intents import ALL_JOBS, State
from isn_controller.state import records
from isn_controller.topology.headers import Protocol
from tests.support import tables
from tests.support.fabrics import clos
from tests.support.tables import Bench


class Unhurried(Executor):
    """Work for other threads, which is done only when the test says."""

    def __init__(self):
        self.waiting = []

    def submit(self, function):
        self.waiting.append((future := Future(), function))
        return future

    def finish(self):
        while self.waiting:
            future, function = self.waiting.pop(0)
            future.set_result(function())


class Cluster(Bench):
    def __init__(self, seed, threads, weights):
        self.rng, self.threads, self.weights = random.Random(seed), threads, weights
        #: By agent and id.
        self.intents, self.activities = {}, {}
        super().__init__(clos(leaves=4, spines=4, hosts_per_leaf=4), lease_seconds=150)
        self.uplinks = [self.fabric.port_names[link] for link in self.fabric.graph.uplinks]

    def happen(self):
        events = {self.admit: 5, self.withdraw: 3, self.pause: 5, self.drain: 1, self.restart: 0.3}
        self.rng.choices(list(events), list(events.values()))[0]()

    def admit(self):
        rng = self.rng
        agent, intents = rng.choice("wxyz"), []
        for _ in range(rng.choice([1, 2, 8, 40])):
            intent = self.intent(
                *rng.sample(self.fabric.nic_names, 2),
                rng.randrange(1, 60_000),
                id=str(rng.randrange(60)),
                job=agent,
                protocol=Protocol.UDP,
                weight=rng.choice(self.weights),
                ack_ratio=rng.choice([0, 0.02]),
            )
            self.intents[agent, intent.id] = intent
            intents.append(intent)
        self.controller.report(agent, Report(intents=intents), self.now)

    def withdraw(self):
        for agent, flow_id in self.some(self.rng.choice([1, 4, 30])):
            del self.intents[agent, flow_id]
            self.controller.report(agent, Report(withdrawn=[flow_id]), self.now)

    def pause(self):
        for agent, flow_id in self.some(self.rng.choice([1, 1, 20])):
            activity = self.rng.random() < 0.4, self.rng.choice([0, 0, 0, 3e9])
            self.controller.report(agent, Report(activity={flow_id: activity}), self.now)

    def drain(self):
        drained = self.rng.sample(self.uplinks, self.rng.choice([0, 1]))
        self.controller.set_drained(self.controller.network.cables_of(drained))

    def restart(self):
        self.calm_down()
        self.new_controller(self.stored(), **self.settings)
        for name in self.switches:
            self.connect(name)

    def some(self, count):
        return self.rng.sample(sorted(self.intents), min(count, len(self.intents)))

    def calm_down(self):
        for _ in range(5):  # for rests after large work, and for inherited pins to go
            self.now += 100
            self.renew_leases()
            for _ in range(400):
                self.threads.finish()
                if not (self.step() or self.controller.has_work or self.threads.waiting):
                    break
            else:
                raise AssertionError("the controller does not settle")

    def check_loads(self):
        aggregates, graph = self.controller.table.aggregates, self.controller.fabric.graph
        load = np.zeros(len(graph.head) + 1)
        np.add.at(load, aggregates.home, aggregates.weight[:, None])
        assert np.allclose(self.controller.table.loads.placed, load[:-1])

    def check_settled(self):
        view, table = self.view(), self.controller.table
        assert sorted(zip(view["agent"], view["id"], strict=True)) == sorted(self.intents)
        assert table.aggregates.live.sum() == table.count == len(self.intents)
        assert (view["state"] == State.CONFIRMED).all()
        for key in self.some(5):
            intent = self.intents[key]
            assert self.trace(intent.header) == [self.path(intent, key[0])]
        assert self.pins == sum(self.controller.count_pins())
        if len(view):
            self.check_paths(view)
            self.check_rates(view)

    def check_paths(self, view):
        table, fabric = self.controller.table, self.controller.fabric
        rows = np.flatnonzero(table.aggregates.members)
        flows = table.demands(rows, table.members(rows))
        homes = table.aggregates.home[rows]
        assert (fabric.graph.capacity_bps[homes[homes != NO_LINK]] > 0).all()

        def peak(paths):
            routes = routes_of(fabric.graph, flows.src, flows.dst, paths, {})
            load = routes.load(flows.weight, len(fabric.graph.head))
            between_switches = np.append(fabric.graph.uplinks, fabric.graph.uplinks ^ 1)
            capacity_bps = np.maximum(fabric.graph.capacity_bps, 1)
            return (load / capacity_bps)[between_switches].max()

        # Equal weights have an exact answer. For others, the whole plan starts from these paths.
        previous = None if len(self.weights) == 1 else homes.copy()
        whole = allocate(fabric.graph, flows, fabric.rule_room, previous)
        assert peak(homes) <= peak(whole.paths) * 1.02 + 1e-15

    def check_rates(self, view):
        capacity_bps = rates.usable_bps(self.controller.network, self.controller.settings.headroom)
        weight = view["scaled_weight"] * ~view["idle"]
        demand_bps = rates.limit_bps(view["app_limited_bps"])
        rate_bps = np.zeros(len(view))
        for _ in range(20):
            acks_bps = view.routes.load(rate_bps * view["ack_ratio"], len(capacity_bps))
            usable_bps = np.maximum(capacity_bps - opposite(acks_bps), 0)
            rate_bps = fair_rates(view.routes, usable_bps, weight, demand_bps).rate_bps
        # Each link is settled to 0.1%, and a flow may get what a few links leave.
        margin_bps = 0.003 * capacity_bps.max() + MIN_PACING_BPS
        assert np.abs(view["rate_bps"] - rate_bps).max() < margin_bps


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("weights", [(1,), (1, 2, 5)], ids=["equal", "unequal"])
@pytest.mark.parametrize("size", ["small", "large", "large and hurried"])
def test_after_every_event_the_state_is_as_good_as_one_made_afresh(
    monkeypatch, size, weights, seed
):
    if size != "small":  # by lowering the sizes at which work is sampled, sliced and put off
        monkeypatch.setattr(planner, "SAMPLE", 12)
        monkeypatch.setattr(pages, "MOST_IN_A_STEP", 24)
        monkeypatch.setattr(planner, "MOST_IN_A_STEP", 24)
        monkeypatch.setattr(planner, "_SLICE", 32)
        monkeypatch.setattr(agents, "MOST_AT_ONCE", 16)
        monkeypatch.setattr(agents, "SLICE", 8)
        monkeypatch.setattr(enforcement, "STARTS_PER_STEP", 32)
        monkeypatch.setattr(rates, "MOST_IN_A_STEP", 100)
    threads = Unhurried()
    monkeypatch.setattr(tables, "AtOnce", lambda: threads)
    cluster = Cluster(seed, threads, weights)
    for _ in range(40):
        for _ in range(cluster.rng.randrange(2, 8) if "hurried" in size else 1):
            cluster.happen()
            for _ in range(cluster.rng.randrange(4)):
                cluster.step()
                cluster.check_loads()
            if cluster.rng.random() < 0.3:
                threads.finish()
        cluster.calm_down()
        cluster.check_loads()
        cluster.check_settled()


@pytest.fixture
def large(monkeypatch):
    """A cluster for which forty flows are a large change."""
    monkeypatch.setattr(planner, "SAMPLE", 4)
    monkeypatch.setattr(planner, "MOST_IN_A_STEP", 12)
    monkeypatch.setattr(pages, "MOST_IN_A_STEP", 12)
    monkeypatch.setattr(agents, "MOST_AT_ONCE", 8)
    monkeypatch.setattr(agents, "SLICE", 8)
    threads = Unhurried()
    monkeypatch.setattr(tables, "AtOnce", lambda: threads)
    return Cluster(0, threads, (1,))


def report(cluster, job, count):
    intents = [cluster.intent("h1", "h5", ord(job) * 500 + n, job=job) for n in range(count)]
    cluster.controller.report(job, Report(intents=intents), cluster.now)


def test_a_flapping_link_does_not_keep_a_large_job_from_its_plan(large):
    report(large, "a", 40)
    for turn in range(20):
        large.controller.set_drained(large.controller.network.cables_of(["leaf4:5"][: turn % 2]))
        large.step()
        large.threads.finish()
    assert len(large.told["a"]) == 40


def test_a_new_flow_does_not_wait_for_a_large_change_that_comes_in_the_same_step(large):
    report(large, "a", 400)
    large.calm_down()
    large.controller.set_drained(large.controller.network.cables_of(["spine1"]))
    report(large, "b", 2)
    large.step()
    assert large.controller.table.aggregates.planning.any()
    assert len(large.told.get("b", ())) == 2


def test_disabling_does_not_wait_for_another_jobs_flows_to_arrive(large):
    report(large, "a", 40)
    large.calm_down()
    assert large.pins
    report(large, "b", 400)
    large.controller.set_disabled([ALL_JOBS])
    for _ in range(15):
        large.step()
        large.threads.finish()
    assert large.controller.agents.backlog and large.pins == 0


def test_a_job_that_was_disabled_just_before_a_restart_is_not_pinned_again(large):
    report(large, "a", 40)
    large.calm_down()
    large.new_controller(large.stored() | {records.DISABLED: ["a"]}, **large.settings)
    for name in large.switches:
        large.connect(name)
    for _ in range(5):
        large.step()
        assert not any(large.controller.count_pins())
