"""The order of the tests. A cable that fails one is left out of those after it."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from datetime import datetime, timezone

import numpy as np

from isn_controller.errors import InputError, UnavailableError, counted, some, suggestion
from isn_controller.topology.units import format_rate
from isn_tools.accept import criteria as checks
from isn_tools.accept import environment
from isn_tools.accept.covering import Cover, Way
from isn_tools.accept.criteria import Criteria
from isn_tools.accept.fault_isolation import Blame, cables_of
from isn_tools.accept.full_fabric import FullFabricTest
from isn_tools.accept.locating import ATTEMPTS, narrowed, survey
from isn_tools.accept.result import RDMA_SCOPE, Fault, Result
from isn_tools.accept.session import Session
from isn_tools.accept.traffic import CORRUPT, Reading, Traffic, milliseconds, percent


class Acceptance:
    def __init__(self, session: Session, criteria: Criteria, hosts: Sequence[str]) -> None:
        """With `hosts`, only they and the links between them are tested."""
        self._session, self._criteria = session, criteria
        self._fabric = fabric = session.fabric
        self._began, graph = time.monotonic(), fabric.graph
        for host in hosts:
            if host not in fabric.host_nics:
                raise InputError(f"unknown host {host!r:.80}{suggestion(host, fabric.host_nics)}")
        cabled = (graph.nic_link >= 0) & (graph.capacity_bps[graph.nic_link] > 0)
        wanted = {
            n for host in hosts or fabric.host_nics for n in fabric.host_nics[host] if cabled[n]
        }
        nics, missing = wanted & session.nics.keys(), environment.missing_agents(session, wanted)
        if len({fabric.nics[nic].node for nic in nics}) < 2:
            raise InputError(
                "a test takes two hosts" + (f", and {missing.text}" if missing else "")
            )
        self._mtu = criteria.mtu or environment.usual_mtu(session, nics)
        no_rdma = environment.why_no_rdma(session, nics)
        if no_rdma and criteria.rdma:
            raise InputError(f"--rdma cannot be tested: {no_rdma}")
        by_rdma = not no_rdma and criteria.rdma is not False
        self._traffic = Traffic(session, criteria, self._mtu, by_rdma)
        started = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self.result = Result(started, environment.describe(session, nics), asdict(criteria))
        self.result.notes += environment.differences(self.result.environment)
        if by_rdma:
            self.result.scope = RDMA_SCOPE
        elif criteria.rdma is None and any(session.nics[nic][1].rdma_device for nic in nics):
            self.result.notes.append(f"RDMA was not tested: {no_rdma}")
        if missing:
            self.result.faults.append(Fault(missing.check, [], missing.text))

        #: By cable: why it is not tested. Those that are at fault are not among them.
        self._left_out = {
            i: "down in the topology" for i, ln in enumerate(fabric.topology.links) if ln.down
        }
        for nic in set(np.flatnonzero(cabled).tolist()) - nics:
            why = "its host has no agent" if nic in wanted else "its host was not asked for"
            self._left_out[int(graph.nic_link[nic]) // 2] = why
        self._left_out |= {
            c: "drained" for c, s in session.out_of_service.items() if s == "drained"
        }
        self._blamed: set[int] = set()
        #: By link: the most that hosts can put on it, and the most that it carried well.
        self._reach = self._cover(graph.capacity_bps.tolist()).reach
        self._proved: dict[int, float] = {}
        self._why_missed = "every path across it also meets a fault"
        self._blame(environment.link_faults(session))
        self._blame(environment.nic_faults(session, nics, self._mtu))
        text = f"{counted(len(nics), 'NIC')}, MTU {self._mtu:,}"
        self.result.record(checks.ENVIRONMENT, text, "the topology's rates")

    def run(self, progress: Callable[[str], None]) -> Result:
        steps = {
            "connectivity, loss and MTU": self._datagrams,
            checks.LATENCY: self._latency,
            checks.BANDWIDTH: self._bandwidth,
            "bisection and all-reduce": self._full_fabric,
        }
        try:
            for name, step in steps.items():
                progress(name)
                step()
                self._blame(environment.link_faults(self._session))
        except (InputError, UnavailableError) as error:
            self.result.faults.append(Fault(checks.COVERAGE, [], f"the test stopped: {error}"))
            self._proved, self._why_missed = {}, "the test stopped"
        self._conclude()
        return self.result

    def _cover(self, capacity: list[float]) -> Cover:
        out = self._left_out.keys() | self._blamed
        return Cover(self._fabric, [c * (link // 2 not in out) for link, c in enumerate(capacity)])

    def _blame(self, blames: Iterable[Blame]) -> None:
        names = self._fabric.port_names
        for symptom, links in blames:
            if (cables := cables_of(links)) - self._blamed - self._left_out.keys():
                ends = [names[2 * cable : 2 * cable + 2] for cable in sorted(cables)]
                sender = names[min(links)] if len(links) == 1 else None
                self.result.faults.append(Fault(symptom.check, ends, symptom.text, sender))
                self._blamed |= cables

    def _survey(
        self, name: str, capacity: list[float], send: Callable[[Sequence[Way]], list[Reading]]
    ) -> list[Reading]:
        found = survey(self._cover(capacity), send)
        self._proved, readings = found.isolation.proved, list(found.readings.values())
        symptoms = [reading.symptom for reading in readings if reading.symptom]
        if len(symptoms) == len(readings) > 2:
            text = f"every path failed, so check the hosts and the limits; one: {symptoms[0].text}"
            self.result.faults.append(Fault(symptoms[0].check, [], text))
        else:
            # A router may report a cut only now. Its word names one link, where paths leave more.
            down = {c for c, state in self._session.out_of_service.items() if state == "down"}
            if down:
                self._blame(environment.link_faults(self._session))
            for blame in found.isolation.blames():
                if down.isdisjoint(cables_of(blame.links)):
                    self._blame([narrowed(blame, found.isolation, self._traffic, self._fabric)])
            for path, symptom in found.isolation.unlocated().items():
                if self._blamed.isdisjoint(link // 2 for link in path):
                    ports = " ".join(self._fabric.path_names(path))
                    text = f"on the path {ports}, whose links passed elsewhere: {symptom.text}"
                    self.result.faults.append(Fault(symptom.check, [], text))
        if count := found.isolation.passing_failures:
            self.result.notes.append(
                f"{name}: {counted(count, 'measurement')} failed, and passed when repeated"
            )
        return [reading for reading in readings if reading.values]

    def _datagrams(self) -> None:
        ones, record = [1.0] * len(self._fabric.ports), self.result.record
        if losses := [r.values[0] for r in self._survey("packets", ones, self._traffic.datagrams)]:
            working = f"{sum(loss < 1 for loss in losses):,} of {counted(len(losses), 'path')} work"
            record(checks.CONNECTIVITY, working, "all", paths=len(losses))
            limit, worst = f"at most {percent(self._criteria.max_loss)}", max(losses)
            record(checks.LOSS, f"{percent(worst)} on the worst path", limit, worst=worst)
            record(checks.MTU, f"tried up to {self._mtu:,} bytes", "all pass", mtu=self._mtu)

    def _latency(self) -> None:
        ones = [1.0] * len(self._fabric.ports)
        if readings := self._survey(checks.LATENCY, ones, self._traffic.echoes):
            trips = np.concatenate([reading.values for reading in readings])
            figures = {f"p{p}": float(np.percentile(trips, p)) for p in (50, 90, 99)}
            figures["max"] = float(trips.max())
            self.result.record(
                checks.LATENCY,
                ", ".join(f"{name} {milliseconds(value)}" for name, value in figures.items()),
                f"each path's p99 at most {milliseconds(self._criteria.max_p99_seconds)}",
                **{f"{name}_seconds": value for name, value in figures.items()},
            )

    def _bandwidth(self) -> None:
        rates = self._fabric.graph.capacity_bps.tolist()
        if readings := self._survey(checks.BANDWIDTH, rates, self._traffic.bulk):
            self.result.pairs = [
                {
                    "path": self._fabric.path_names(path),
                    "payload_bps": rate,
                    "expected_bps": expected,
                }
                for path, _, (rate,), expected in readings
            ]
            median = float(np.median([reading.values[0] for reading in readings]))
            least = min(reading.values[0] / reading.expected_bps for reading in readings)
            self.result.record(
                checks.BANDWIDTH,
                f"median {format_rate(median, 3)}; the worst path has {percent(least)}",
                f"at least {percent(self._criteria.min_bandwidth)}",
                median_bps=median,
                least_share=least,
            )

    def _full_fabric(self) -> None:
        out = self._left_out.keys() | self._blamed | self._session.out_of_service.keys()
        test = FullFabricTest(
            self._fabric, set(range(len(self._fabric.topology.links))) - out, self._mtu
        )
        if ways := test.bisection():
            self._throughput(checks.BISECTION, lambda: self._traffic.bulk(ways, 0), sum)
        if rings := test.rings():
            self._throughput(checks.COLLECTIVE, lambda: self._traffic.rings(rings), min)
        if test.parted and not self.result.faults:
            a, b = (self._fabric.nics[nic] for nic in test.parted[0])
            self.result.faults.append(Fault(checks.CONNECTIVITY, [], f"no path joins {a} and {b}"))

    def _throughput(
        self, check: str, send: Callable[[], list[Reading]], join: Callable[[list[float]], float]
    ) -> None:
        least, rate, expected = self._criteria.min_throughput, 0.0, 1.0
        for _ in range(ATTEMPTS):
            readings = send()
            symptoms = [reading.symptom for reading in readings if reading.symptom]
            expected = join([reading.expected_bps for reading in readings])
            rate = max(rate, join([sum(reading.values) for reading in readings]))
            if CORRUPT in symptoms or (rate >= least * expected and not symptoms):
                break
        text = f"{format_rate(rate, 3)}, {percent(rate / expected)} of {format_rate(expected, 3)}"
        required = f"at least {percent(least)}"
        self.result.record(check, text, required, payload_bps=rate, expected_bps=expected)
        if CORRUPT in symptoms:
            self.result.faults.append(Fault(CORRUPT.check, [], f"in the {check}, {CORRUPT.text}"))
        elif symptoms or rate < least * expected:
            cause = f"; on one path, {symptoms[0].text}" if symptoms else ""
            self.result.faults.append(Fault(check, [], f"the {check} reached {text}{cause}"))

    def _conclude(self) -> None:
        result, session, names = self.result, self._session, self._fabric.port_names
        cables, missed = len(self._fabric.topology.links), []
        for cable in sorted(set(range(cables)) - self._blamed):
            links, why = (2 * cable, 2 * cable + 1), self._left_out.get(cable)
            if not why and not any(link in self._reach for link in links):
                why = "no path between the tested hosts crosses it"
            elif not why and not all(self._proved.get(link) for link in links):
                why = self._why_missed
                missed.append(" - ".join(names[link] for link in links))
            if why:
                result.untested.append(
                    {"endpoints": [names[link] for link in links], "reason": why}
                )
        if not session.rounds and not result.faults:
            result.faults.append(Fault(checks.COVERAGE, [], "no traffic could be sent"))
        if missed:
            result.faults.append(Fault(checks.COVERAGE, [], f"not cleared yet: {some(missed, 3)}"))
        self._record_coverage(cables)
        rates = self._fabric.graph.capacity_bps
        if light := {ln // 2 for ln, load in self._reach.items() if load < 0.98 * rates[ln]}:
            result.notes.append(
                f"the hosts are too few or too slow to fill {counted(len(light), 'link')}"
            )
        if session.confirmed_cables or session.miswired:
            text = f"LLDP confirms {session.confirmed_cables:,} of {counted(cables, 'link')}"
            result.record(checks.CABLING, text, "as in the topology")
        else:
            result.checks[checks.CABLING].measured = "no LLDP was seen"
        out = sum(fault.check == checks.LINKS for fault in result.faults)
        result.record(checks.LINKS, f"the controller sees {counted(out, 'failed link')}", "none")
        if checked := self._traffic.checked_bytes:
            result.record(
                checks.ACCURACY, f"{checked / 1e6:,.1f} MB compared", "no change", bytes=checked
            )
        result.rounds, result.seconds = session.rounds, round(time.monotonic() - self._began, 1)
        result.close()

    def _record_coverage(self, cables: int) -> None:
        """A link that no traffic could be held to is named in a fault, and was not tested."""
        faults = [fault for fault in self.result.faults if fault.check == checks.COVERAGE]
        unreached = {tuple(ends) for fault in faults for ends in fault.links}
        untested = len(unreached | {tuple(link["endpoints"]) for link in self.result.untested})
        tested, of_all = cables - untested, f"of {counted(cables, 'link')}"
        if not faults:
            text = f"tested {tested:,} {of_all}"
        elif untested:
            text = f"no verdict on {untested:,} {of_all}"
        else:
            text = "the test did not finish"
        self.result.record(checks.COVERAGE, text, "all in use", links=tested)
