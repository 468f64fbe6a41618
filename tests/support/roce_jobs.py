"""RoCE jobs that run, stall and die on model switches, in virtual time.

Their packets are numbers, which the agent's own code samples. Each host has an agent, which reports
at moments of its own.
"""

import asyncio
import random
import selectors
from collections import Counter
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

from isn.v1.evidence_pb2 import Evidence
from isn_agent.rdma.netlink import Reading
from isn_agent.rdma.queue_pair import QueuePair
from isn_controller.diagnosis.explain import explain
from isn_controller.diagnosis.roce import status
from isn_controller.diagnosis.roce.examiner import Examiner
from isn_controller.diagnosis.roce.pairs import Pairs
from isn_controller.diagnosis.snapshot import JobSnapshot
from isn_controller.flows.agents import Report
from isn_controller.flows.intents import IDLE_SHARE
from isn_controller.routing.forwarding import way_back
from tests.support.queue_pairs import RoceBench

ROUND_SECONDS, MTU, WINDOW = 0.1, 4096, 128
READY, ERROR = 3, 6


class VirtualLoop(asyncio.SelectorEventLoop):
    """It never waits: it moves the bench's clock instead."""

    def __init__(self, bench):
        class Selector(selectors.SelectSelector):
            def select(self, timeout):
                bench.now += timeout
                return []

        self.time = lambda: bench.now
        super().__init__(Selector())

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()
        future.set_result(function(*arguments))
        return future


@dataclass(eq=False)
class End:
    intent: object
    agent: str
    sampled: QueuePair
    sent: float = 0
    received: float = 0
    state: int = READY
    ended_at: float | None = None
    #: Its agent samples it in one round of so many, the given one.
    sampling: tuple = (1, 0)


@dataclass(eq=False)
class Connection:
    sender: End
    receiver: End
    #: Of the time: whether it has data to send.
    when: object
    is_stuck: bool = False
    ends: tuple = field(init=False)

    def __post_init__(self):
        self.ends = self.sender, self.receiver


class RunningBench(RoceBench):
    """Faults are by link: `dead` is a set, `loss` and `speed` give parts."""

    def __init__(self, fabric, seed=0, **settings):
        self.dead, self.loss, self.speed, self.queued = set(), {}, {}, set()
        self.connections, self.absent, self.rounds = [], set(), 0
        #: By router: the part of its answers that it drops, and how long it takes for the rest.
        self.policed, self.answer_seconds = {}, {}
        #: By NIC: how many pause frames it receives a second, if it counts them.
        self.pauses = {}
        self.nic_driver = "mlx5_core"
        self.loop = None
        random.seed(seed)  # so the first ports that probes try are those of queue pairs
        super().__init__(fabric, seed=seed)
        if settings:
            self.start_controller(**settings)
        self.loop = VirtualLoop(self)
        self.agents = {nic: f"agent{nic}" for nic in range(len(fabric.nics))}
        for nic, agent in self.agents.items():
            self.controller.agent_connected(agent, [nic], self.now)
        self._woken = asyncio.Event()
        self.examiner = self.loop.run_until_complete(self._start())

    async def _start(self):
        examiner = Examiner(self.controller, self._woken.set)
        work = self._stepping(), self._sending(), examiner.watch()
        self._tasks = list(map(asyncio.create_task, work))
        return examiner

    def close(self):
        for task in self._tasks:
            assert not task.done(), task.exception()
            task.cancel()
        self.wait(0)
        self.loop.close()

    def wait(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))

    def explained(self, job="job"):
        roce = self.loop.run_until_complete(self.examiner.explain(job, 10))
        return explain(JobSnapshot(self.controller, self.view(), job, 10, self.now), roce)

    def explained_without_probes(self, job="job"):
        """As the page does."""
        return self.examiner.memory().explain(
            Pairs(self.controller, self.view(), 10, self.now), job
        )

    def concerns(self):
        failures = self.controller.agents.ended.failures.values()
        pairs = Pairs(self.controller, self.view(), 10, self.now)
        found = [*status.failures(failures, self.now), *status.concerns(pairs)]
        return [*self.examiner.concerns(), *found]

    def connect_over(self, src, dst, is_wanted=lambda path: True, when=lambda now: True, **fields):
        """Make a connection from a port whose path is wanted. Its ACKs go where they fall."""
        while not is_wanted(self.hashed_path((data := self.queue_pair(src, dst, **fields)).header)):
            pass
        back = self.queue_pair(dst, src, **fields)
        ends = []
        for own, peer in ((data, back), (back, data)):
            facts = SimpleNamespace(src="", dst="", driver=self.nic_driver, path_mtu=MTU)
            sampled = QueuePair({"id": own.id}, facts, 0, self.now)
            intent = replace(own, peer_qp_number=peer.qp_number)
            ends.append(End(intent, self.agents[own.header.src], sampled))
            report = Report(intents=[intent], activity={own.id: (True, 0)})
            self.controller.report(ends[-1].agent, report, self.now)
        self.connections.append(Connection(*ends, when))
        return self.connections[-1]

    def links_of(self, end):
        return self.real_path(end.intent)

    def end(self, *ends):
        for end in ends or [end for each in self.connections for end in each.ends]:
            if end.ended_at is None:
                self._sample(end)
                end.sampled.end()
                end.ended_at = self.now
                self.controller.report(end.agent, Report(withdrawn=[end.intent.id]), self.now)

    def lose_agent(self, nic):
        self.absent.add(agent := self.agents[nic])
        self.controller.agent_disconnected(agent)

    async def _stepping(self):
        while True:
            tick = self.loop.call_later(
                0.02 if self.controller.is_hurried else 0.2, self._woken.set
            )
            await self._woken.wait()
            self._woken.clear()
            tick.cancel()
            self.step()
            if self.driver.switches:  # they follow the controller's routes
                self.routers = self.controller.network.forwarding
            await asyncio.sleep(0.02)

    async def _sending(self):
        while True:
            await asyncio.sleep(ROUND_SECONDS)
            self.rounds += 1
            self._send()
            for nic, agent in self.agents.items():
                if agent not in self.absent:
                    self.controller.renew(agent, self.now)
                    self._report(agent, is_due=(self.rounds + 7 * nic) % 20 == 0)

    def _send(self):
        """All of a job's connections go at the pace of its slowest, as in a collective."""
        active = [each for each in self.connections if each.when(self.now)]
        active = [each for each in active if each.sender.ended_at is None]
        active = [each for each in active if self.now > each.sender.sampled.began_at + 1]
        paths = {each: self.links_of(each.sender) for each in active}
        sharing = Counter(link for path in paths.values() for link in path)
        capacity_bps = self.controller.network.cabled.graph.capacity_bps
        shares = {
            link: capacity_bps[link]
            * self.speed.get(link, 1)
            * (1 - 10 * self.loss.get(link, 0))
            / count
            for link, count in sharing.items()
        }
        pace = {}
        for each, path in paths.items():
            job = each.sender.intent.job
            is_cut = self.dead.intersection(path) or each.receiver.ended_at is not None
            if is_cut or self.dead.intersection(self.links_of(each.receiver)):
                if not each.is_stuck:
                    each.sender.sent += WINDOW
                    each.receiver.received += 0 if is_cut else WINDOW
                each.is_stuck = True
                pace[job] = 0
            else:
                each.is_stuck = False
                pace[job] = min(pace.get(job, 1e30), *(shares[link] for link in path))
        self.queued = set()
        for each, path in paths.items():
            if rate_bps := pace[each.sender.intent.job]:
                packets = rate_bps * ROUND_SECONDS / (8 * (MTU + 82))
                each.sender.sent += packets
                each.receiver.received = each.sender.sent
                each.receiver.sent += packets / 64
                each.sender.received = each.receiver.sent
                self.queued |= {
                    link
                    for link in path[1:]
                    if shares[link] == rate_bps < shares[path[0]] and link not in self.loss
                }

    def _sample(self, end):
        psns = (int(count + 0xFFF000) % (1 << 24) for count in (end.sent, end.received))
        end.sampled.observe(Reading(end.state, *psns, 0), self.now, 0)

    def _report(self, agent, is_due):
        ends = [end for each in self.connections for end in each.ends if end.agent == agent]
        for end in ends:
            if end.ended_at is None and self.rounds % end.sampling[0] == end.sampling[1]:
                was_idle = end.sampled.idle
                self._sample(end)
                if (idle := end.sampled.idle) != was_idle:
                    is_sender = any(end is each.sender for each in self.connections)
                    share = 1.0 if is_sender and not idle else IDLE_SHARE
                    intents = [replace(end.intent, nic_share=share)]
                    report = Report(intents=intents, activity={end.intent.id: (idle, 0)})
                    self.controller.report(agent, report, self.now)
        if is_due:
            evidence = Evidence()
            for nic, rate in self.pauses.items():
                if self.agents[nic] == agent:
                    ip = self.fabric.addresses[nic]
                    evidence.nics.add(ip=ip, pauses_received=int(rate * self.now))
            for end in ends:
                if end.ended_at is None or self.now - end.ended_at < 15:
                    end.sampled.write_sample(evidence.queue_pairs.add(), self.now)
            over = [
                s for s in evidence.queue_pairs if s.ended or s.HasField("seconds_since_failed")
            ]
            self.controller.last_samples(agent, over, self.now)
            self.controller.telemetry_received(agent, evidence.SerializeToString(), self.now)

    def carries(self, port):
        return super().carries(port) and not {
            link ^ way for link in self.dead for way in (0, 1)
        } & {self.fabric.link_from[port]}

    def answer(self, probe):
        if not self.loop:
            return super().answer(probe)
        self.probed.append((self.now, probe.key))
        switch, _, header, ttl, _ = probe.key
        if ttl:
            if self.agents[header.src] in self.absent:
                return self.controller.probe_not_sent(probe.id, "no agent", self.now)
            out = self.hashed_path(header)[:ttl]
            crossed = out + way_back(out)
        else:
            ends = [self.routers.address[nic] for nic in header[:2]]
            assert not any(
                (match.src, match.dst, match.src_port) == (*ends, header.src_port)
                for model in self.switches.values()
                for match in model.pins
            ), "a probe has a header that is pinned"
            out = crossed = (self.choose(switch, header),)
        arrival = self.fabric.ports[out[-1] ^ 1]
        assert arrival.node in self.switches, "a probe reached a host"
        if arrival.node in self.silent or self.dead.intersection(crossed):
            return None
        if any(self.random.random() < self.loss.get(link, 0) for link in crossed):
            return None
        if arrival.node in self.policed and self.random.random() < self.policed[arrival.node]:
            return None

        def arrive():
            if ttl:
                address = self.fabric.far_address(out[-1]) or "169.254.0.1"
                self.controller.probe_answered(probe.id, address, "", self.now)
            else:
                self.driver.probe_caught(self.dpid[arrival.node], int(arrival.name), probe.id)
            self._woken.set()

        seconds = 0.2 if self.queued.intersection(crossed) else 0.002
        self.loop.call_later(seconds + self.answer_seconds.get(arrival.node, 0), arrive)
        return None
