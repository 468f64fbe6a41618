"""The page and the metrics of a large controller with no switches; throttling; and the log."""

import ast
import asyncio
import logging
import re
import time
from copy import copy
from dataclasses import replace
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest

from isn.v1.diagnosis_pb2 import ExplainResponse, Finding
from isn_controller import logs
from isn_controller.controller import Report
from isn_controller.diagnosis.service import Diagnosis
from isn_controller.diagnosis.troubles import Trouble
from isn_controller.drawing.colours import FAILED, load_colour
from isn_controller.drawing.drawing import draw
from isn_controller.drawing.heatmap import Cell, cells_svg
from isn_controller.flows.intents import Intent
from isn_controller.topology.clos import Clos
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.file import dump_topology, load_topology
from isn_controller.topology.headers import Header
from isn_controller.web import snapshot
from isn_controller.web.concerns import KINDS
from isn_controller.web.details import render_job
from isn_controller.web.events import Journal
from isn_controller.web.metrics import MAX_LINK_SERIES, Metrics
from isn_controller.web.page import Overview, render_page
from isn_controller.web.search import search
from isn_controller.web.throttling import Shared, Turns
from isn_controller.web.verdicts import Verdicts
from tests.support.assembled import assembled, make_controller
from tests.support.fabrics import clos
from tests.support.http import samples
from tests.support.processes import ROOT


@pytest.fixture(scope="module")
def large():
    """2,048 hosts, more links than there may be series, and a job for every host."""
    clos = Clos(leaves=32, spines=72, hosts_per_leaf=64, rate="100Gbps")
    state = assembled(fabric := Fabric(clos.build("large")))
    state.leadership.install(fabric, controller := make_controller(fabric))
    intents = [Intent(f"{n}", f"job{n}", "c", Header(n, n ^ 64, src_port=1)) for n in range(2048)]
    controller.report("agent", Report(intents=intents), 0)
    controller.step(0)
    while controller.has_work or controller.table.aggregates.planning.any():
        controller.step(0)
    return asyncio.run(snapshot.take(state, Diagnosis(state), Journal()))


def page_of(seen, verdicts=None):
    return render_page(seen, Overview(seen, seen.lead, verdicts or Verdicts()))


def test_without_counters_the_page_says_that_its_load_is_only_planned(large):
    html = page_of(large)
    assert "computed, not measured" in html and "There are no counters" in html
    assert "the worst 100 of 2,048" in html and len(html) < 700_000
    assert "utilization_ratio{" not in Metrics().render(large).decode()


def test_jobs_take_turns_to_be_explained_and_a_slow_one_comes_first_among_thousands(large):
    def explain(job):
        asked.append(job)
        if job == "job7":
            raise ZeroDivisionError
        causes = [Finding(kind="bottleneck", text="Full.", cost=0.5)] * (job == "job999")
        return ExplainResponse(job=job, verdict="bottleneck" if causes else "none", causes=causes)

    asked, verdicts = [], Verdicts()
    while len(asked) < 2048:
        verdicts.take_turn(SimpleNamespace(reading=large.lead.findings.reading, explain=explain))
    assert len(asked) == len(set(asked)) == 2048
    assert re.search(r"#job=(\w+)", page_of(large, verdicts))[1] == "job999"
    assert verdicts.latest("job7", large.lead.findings.reading.now).answer.verdict == "unknown"
    assert verdicts.latest("job7", large.lead.findings.reading.now + 3600) is None


@pytest.mark.parametrize(
    ("words", "first", "total"),
    [
        ("h777", "h777", 2),
        (" Leaf7 : 100 ", "leaf7:100", 1),
        ("leaf7:100 -> spine36:7", "leaf7:100", 1),
        ("10.0.2.64", "h128", 1),
        ("ob204", "job204", 9),
        ("leaf3", "leaf3", 4 * 137),
        (".*", None, 0),
        (" ", None, 0),
    ],
)
def test_the_search(large, words, first, total):
    things, count = search(words, large.fabric, large.lead.findings.reading.jobs)
    assert (things[0].name if things else None, count) == (first, total)


def test_neither_a_hot_link_nor_a_failed_one_hides_among_thousands(large):
    names, findings = large.fabric.port_names, copy(large.lead.findings)
    hot, failed = names.index("spine9:20"), names.index("leaf7:100")
    measured_bps = np.full(len(names), 30e9)
    measured_bps[hot], measured_bps[[failed, failed ^ 1]] = 97e9, 0
    states = ["silent" if cable == failed // 2 else "up" for cable in range(len(names) // 2)]
    findings.reading = replace(
        findings.reading,
        measured_bps=measured_bps,
        unmanaged_bps=measured_bps / 2,
        link_states=states,
        troubles=[Trouble(0, "leads to <script>", "", miswired=True), Trouble(failed, "out", "")],
    )
    html = page_of(seen := large._replace(lead=large.lead._replace(findings=findings)))
    assert f'"{load_colour(0.97)}"><title>spine9:20 → {names[hot ^ 1]}: 97%' in html
    assert f'"{FAILED}"><title>leaf7:100 → {names[failed ^ 1]}: silent' in html
    assert f"{names[0]} → {names[1]}: miswired, at 30%" in html
    assert "leads to &lt;script&gt;" in html and "<script>" not in html
    assert re.search(r">(\S+) sends at least", html)[1] == "spine9:20"
    assert f"unmanaged traffic also leaves {len(names) - 102:,} other ports" in html

    metrics = samples(text := Metrics().render(seen).decode())
    assert text.count("isn_link_utilization_ratio{") == MAX_LINK_SERIES < len(names)
    assert metrics["isn_link_utilization_ratio", names[hot ^ 1], "spine9:20"] == 0.97
    assert metrics["isn_tier_peak_utilization_ratio", "1"] == 0.97
    assert metrics["isn_tier_peak_utilization_ratio", "0"] == 0.3
    assert metrics["isn_jobs",] == 2048 and "job1" not in text


def test_a_link_with_no_counters_is_not_hidden_by_an_idle_one(large):
    findings = copy(large.lead.findings)
    measured_bps = np.full(len(large.fabric.port_names), np.nan)
    measured_bps[large.fabric.link_from["h1:eth0"]] = 0
    findings.reading = replace(findings.reading, measured_bps=measured_bps)
    seen = large._replace(lead=large.lead._replace(findings=findings))
    assert "0% or more" in render_job(Overview(seen, seen.lead, Verdicts()), "job0")
    assert f'"{load_colour(0)}"><title>h1:eth0' not in page_of(seen)


def test_a_load_over_100_percent_has_the_legends_last_colour(large):
    findings = copy(large.lead.findings)
    findings.reading = replace(findings.reading, measured_bps=2 * large.fabric.graph.capacity_bps)
    html = page_of(large._replace(lead=large.lead._replace(findings=findings)))
    assert set(re.findall(r'fill="(#\w+)"', html)) == {load_colour(1)}


def test_each_kind_of_concern_has_a_place_on_the_page():
    proto = (ROOT / "proto/isn/v1/diagnosis.proto").read_text()
    comment = proto.partition("message Concern {")[2].partition("string kind")[0]
    assert set(re.findall(r'"(\w+)"', comment)) == {*KINDS, "standby", "loading"}


@pytest.mark.parametrize(("leaves", "spines", "hosts"), [(2, 4, 8), (8, 4, 2), (12, 2, 6)])
def test_real_names_all_stay_in_the_drawing_and_differ(tmp_path, leaves, spines, hosts):
    text = dump_topology(clos(leaves=leaves, spines=spines, hosts_per_leaf=hosts).topology)
    text = re.sub(r"\bh(\d+)", r"dgx-h100-rack07-n\1.cluster.example.net", text)
    (file := tmp_path / "f.yaml").write_text(
        re.sub(r"\b(leaf|spine)(\d+)", r"dc1-pod2-\1-\2", text)
    )
    fabric = Fabric(load_topology(str(file)))
    boxes = draw(fabric, np.zeros(len(fabric.ports)), width=780).boxes
    assert [box.label for box in boxes] == [box.name.partition(".")[0] for box in boxes]
    for a, b in combinations(boxes, 2):
        assert abs(a.y - b.y) >= 20 or abs(a.x - b.x) >= (a.width + b.width) / 2


def test_a_heat_maps_labels_stay_text():
    assert "<title>&lt;b&gt;&amp;</title>" in cells_svg([Cell(0, 0, 1, 1, "#000", "<b>&", 0)])


def test_links_and_switches_that_change_together_are_one_event_and_a_flap_stays_in_order():
    def log(template, *arguments):
        journal.emit(
            logging.makeLogRecord({"msg": template, "args": arguments, "levelname": "INFO"})
        )

    logging.getLogger("isn_controller").removeHandler(journal := Journal())
    for leaf in range(200):
        log("%s connected from %s", f"leaf{leaf}", "10.0.0.1")
        log("link %s - %s is %s", f"leaf{leaf}:1", f"spine1:{leaf}", "down")
    for state in ("down", "held", "down"):
        log("link %s - %s is %s", "leaf1:2", "spine2:1", state)
    events, counts = journal.read()
    assert [event.message for event in events] == [
        *(f"link leaf1:2 - spine2:1 is {state}" for state in ("down", "held", "down")),
        "200 links of spine1 are down",
        "200 switches connected: leaf0, leaf1, leaf2, leaf3, leaf4 and 195 more",
    ]
    assert counts["link_state"] == 203


def test_viewers_share_one_rendering_and_its_maker_rests():
    def work():
        began.append(time.monotonic())
        until = time.thread_time() + 0.02
        while time.thread_time() < until:
            pass
        return len(began)

    async def prepare():
        return work

    async def watch():
        shared = Shared(prepare)
        assert await asyncio.gather(*(shared.get() for _ in range(500))) == [1] * 500
        while await shared.get() == 1:
            await asyncio.sleep(0.001)

    began = []
    asyncio.run(watch())
    assert began[1] - began[0] >= 0.2


def test_requests_pass_in_order_and_no_faster_than_their_rate():
    async def ask(number, turns):
        await turns.wait()
        passed.append(number)

    async def crowd():
        turns = Turns(200)
        await asyncio.gather(*(ask(number, turns) for number in range(21)))

    passed, began = [], time.monotonic()
    asyncio.run(crowd())
    assert passed == list(range(21)) and time.monotonic() - began >= 0.099


def test_each_named_event_is_logged_somewhere_and_documented():
    templates = {
        argument.value
        for file in (ROOT / "isn_controller").rglob("*.py")
        for call in ast.walk(ast.parse(file.read_text()))
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)
        if getattr(call.func.value, "id", "") == "log"
        for argument in call.args
        if isinstance(argument, ast.Constant)
    }
    manual = (ROOT / "docs/monitoring.md").read_text()
    for template, names in logs.EVENTS.items():
        event, *fields = names.split()
        assert template in templates and template.count("%") == len(fields), template
        assert f"`{event}`" in manual


def test_nobodys_text_can_forge_a_line_of_the_log():
    record = logging.makeLogRecord({"msg": "%s disconnected", "args": ("a\x1b[2J\nERROR é",)})
    assert logs._Text().format(record) == "a\\x1b[2J\n  ERROR é disconnected"
    assert len(logs._Json().format(record).splitlines()) == 1
