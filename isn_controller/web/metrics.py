"""The metrics. Labels come from fixed lists or from the topology, and never from jobs or agents."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import version
from itertools import compress, product
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from prometheus_client import Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from isn_controller.allocator.graph import NO_SWITCH, FloatArray
from isn_controller.diagnosis.reading import Reading
from isn_controller.flows.intents import ALL_JOBS, Mechanism, State
from isn_controller.routing.health import Cause
from isn_controller.web.snapshot import Lead, Snapshot

#: The most series in a metric by link. Past it, those that matter least are left out.
MAX_LINK_SERIES = 8192
_STEP_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class Metrics:
    def __init__(self) -> None:
        self._version, self._process = version("isn"), ProcessCollector(registry=None)
        self._steps = Histogram(
            "isn_step_duration_seconds",
            "Time for one round of decisions, in which the controller hears nothing.",
            ["kind"],
            buckets=_STEP_BUCKETS,
            registry=None,
        )
        self._by_kind = [self._steps.labels(kind) for kind in ("upkeep", "plan")]

    def stepped(self, seconds: float, replanned: bool) -> None:
        self._by_kind[replanned].observe(seconds)

    def render(self, snapshot: Snapshot) -> bytes:
        return generate_latest(cast(Any, SimpleNamespace(collect=lambda: self._all(snapshot))))

    def _all(self, snapshot: Snapshot) -> Iterator[Metric]:
        yield from self._process.collect()
        for steps in self._steps.collect():
            steps.samples = [each for each in steps.samples if not each.name.endswith("_created")]
            yield steps
        yield _gauges("build_info", "The release.", "version", {(self._version,): 1})
        yield _gauge(
            "leader", "1 if this controller leads, 0 if it stands by.", bool(snapshot.lead)
        )
        yield _gauge("observing", "1 under --observe.", snapshot.observing)
        yield _gauge("store_failing", "1 while state cannot be stored.", snapshot.store_failing)
        events = CounterMetricFamily("isn_events", "Lines in the log.", labels=["event"])
        for name, count in snapshot.event_counts.items():
            events.add_metric([name], count)
        yield events
        if lead := snapshot.lead:
            yield from _of_flows(lead)
            yield from _of_switches(lead)
            yield from _of_faults(lead.findings.reading)
            yield from _of_load(lead.findings.reading)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"isn_{name}", meaning, value)


def _gauges(name: str, meaning: str, labels: str, values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"isn_{name}", meaning, labels=labels.split())
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def _of_flows(lead: Lead) -> Iterator[Metric]:
    reading = lead.findings.reading
    flows = reading.flows
    counts = {
        (state.name.lower(), how.name.lower()): int(
            np.sum((flows.state == state) & (flows["mechanism"] == how))
        )
        for state, how in product(State, Mechanism)
    }
    yield _gauges("flows", "Flows that the controller holds.", "state mechanism", counts)
    yield _gauge("paced_flows", "Flows held to a rate.", flows["paced"].sum())
    yield _gauge("idle_flows", "Flows with nothing to send.", flows["idle"].sum())
    yield _gauge("jobs", "Jobs that have flows.", len(np.unique(flows["job_code"])))
    yield _gauge("agents", "Agents whose leases are running.", reading.agents)
    yield _gauge("disabled", "1 while ISN is disabled for all jobs.", ALL_JOBS in reading.disabled)
    yield _gauge("disabled_jobs", "Jobs disabled by name.", len({*reading.disabled} - {ALL_JOBS}))
    yield CounterMetricFamily("isn_probes", "Probes sent to learn switches' hashes.", lead.probes)


def _of_switches(lead: Lead) -> Iterator[Metric]:
    reading = lead.findings.reading
    for field, meaning in (
        ("connected", "1 while a programmed switch is connected."),
        ("forwarding", "1 while it has confirmed all its routes."),
        ("left_alone", "1 while ISN keeps no rules in it."),
    ):
        values = {(switch.name,): bool(getattr(switch, field)) for switch in reading.switches}
        yield _gauges(f"switch_{field}", meaning, "switch", values)
    answering = {(router.name,): not router.failure for router in reading.routers}
    yield _gauges("router_answering", "1 while a router answers SNMP.", "switch", answering)
    pins = {(switch.name,): lead.pins[switch.switch] for switch in reading.switches}
    yield _gauges("switch_pins", "Pin rules that it should hold.", "switch", pins)


def _of_faults(reading: Reading) -> Iterator[Metric]:
    names, is_cabled = reading.fabric.port_names, reading.fabric.graph.capacity_bps > 0
    states = Counter(compress(reading.link_states, is_cabled[::2].tolist()))
    kinds = "up", "unknown", *(cause.value for cause in Cause)
    counts = {(state,): states[state] for state in kinds}
    yield _gauges("links", "Cables, but for those that the topology marks down.", "state", counts)
    miswired = [each.link for each in reading.troubles if each.miswired]
    links = [each.link for each in reading.troubles if not each.miswired and is_cabled[each.link]]
    out = {
        (names[link], names[link ^ 1], reading.link_states[link // 2]): 1
        for link in links[:MAX_LINK_SERIES]
    }
    yield _gauges("link_out_of_service", "1 for each cable that is out.", "port peer state", out)
    is_read = any(router.has_lldp and not router.failure for router in reading.routers)
    if is_read or any(switch.forwarding for switch in reading.switches):  # or nobody hears LLDP
        meaning = "Ports that LLDP shows to lead elsewhere."
        yield _gauge("miswired_ports", meaning, len(miswired))
    wrong = {(names[link], names[link ^ 1]): 1 for link in miswired[:MAX_LINK_SERIES]}
    yield _gauges("port_miswired", "1 for each, with its intended peer.", "port peer", wrong)


def _of_load(reading: Reading) -> Iterator[Metric]:
    graph, names = reading.fabric.graph, reading.fabric.port_names
    load, unmanaged = reading.share(reading.measured_bps), reading.share(reading.unmanaged_bps)
    counted = np.flatnonzero(~np.isnan(load))

    def by_link(values: FloatArray, links: Any) -> dict[tuple[str, str], float]:
        busiest: Iterable[int] = links[np.argsort(-values[links], kind="stable")[:MAX_LINK_SERIES]]
        return {(names[link], names[link ^ 1]): round(float(values[link]), 4) for link in busiest}

    meaning = "Measured rate out of a port, over its link's rate."
    yield _gauges("link_utilization_ratio", meaning, "port peer", by_link(load, counted))
    meaning = "The part of a link that is set aside for traffic that no intent accounts for."
    found = by_link(unmanaged, np.flatnonzero((unmanaged > 0) & ~np.isnan(load)))
    yield _gauges("link_unmanaged_ratio", meaning, "port peer", found)
    for name, rates in (
        ("errors", reading.errors_per_second),
        ("discards", reading.discards_per_second),
    ):
        meaning = f"The {name} that routers count in what a port sends."
        found = by_link(rates, np.flatnonzero(~np.isnan(rates)))
        yield _gauges(f"link_{name}_per_second", meaning, "port peer", found)

    ends = np.stack([graph.tail[counted], graph.head[counted]])
    tier = np.where(ends == NO_SWITCH, 0, graph.tier[ends]).min(axis=0)
    loads = {(str(each),): load[counted[tier == each]] for each in np.unique(tier)}
    for name, reduce in (("peak", np.max), ("mean", np.mean)):
        meaning = f"The {name} over a tier's measured uplinks, both ways. Hosts are tier 0."
        values = {key: float(reduce(each)) for key, each in loads.items()}
        yield _gauges(f"tier_{name}_utilization_ratio", meaning, "tier", values)
