"""The page and the metrics of a large controller with no switches; throttling; and the log."""

import ast
import asyncio
import logging
import time
from dataclasses import replace

import numpy as np
import pytest

from isn_controller import logs
from isn_controller.controller import Report
from isn_controller.drawing.colours import FAILED, load_colour
from isn_controller.flows.intents import Intent
from isn_controller.topology.clos import Clos
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.headers import Header
from isn_controller.web import snapshot
from isn_controller.web.metrics import MAX_LINK_SERIES, Metrics
from isn_controller.web.page import Page
from isn_controller.web.throttling import Shared, Turns
from tests.support.assembled import assembled, make_controller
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
    return asyncio.run(snapshot.take(state, logs.Journal()))


def test_without_counters_the_page_says_that_its_load_is_only_planned(large):
    html = Page(large).html
    assert "computed, not measured" in html and "There are no counters" in html
    assert "100 of 2,048" in html and len(html) < 600_000
    assert "utilization_ratio{" not in Metrics().render(large).decode()


def test_neither_a_hot_link_nor_a_failed_one_hides_among_thousands(large):
    names = large.fabric.port_names
    hot, failed = names.index("spine9:20"), names.index("leaf7:100")
    measured_bps = np.full(len(names), 30e9)
    measured_bps[hot], measured_bps[[failed, failed ^ 1]] = 97e9, 0
    lead = replace(large.lead, measured_bps=measured_bps, out={failed // 2: "silent"})
    lead.miswired = {0: "<script>"}
    html = Page(seen := large._replace(lead=lead)).html
    assert f'"{load_colour(0.97)}"><title>spine9:20 → {names[hot ^ 1]}: 97%' in html
    assert f'"{FAILED}"><title>leaf7:100 → {names[failed ^ 1]}: silent' in html
    assert "leads to &lt;script&gt;" in html and "<script>" not in html

    metrics = samples(text := Metrics().render(seen).decode())
    assert text.count("isn_link_utilization_ratio{") == MAX_LINK_SERIES < len(names)
    assert metrics["isn_link_utilization_ratio", names[hot ^ 1], "spine9:20"] == 0.97
    assert metrics["isn_tier_peak_utilization_ratio", "1"] == 0.97
    assert metrics["isn_tier_peak_utilization_ratio", "0"] == 0.3
    assert metrics["isn_jobs",] == 2048 and "job1" not in text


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
