"""What Chromium shows of half-broken fabrics of Open vSwitch, against `isn status` and `explain`.

Agents' measurements are made up, and the large fabric's routers are models.
tests/lab/test_bgp_parallel.py has the page on real routers.
"""

import signal
import time
from contextlib import ExitStack
from types import SimpleNamespace

import grpc
import pytest
from selenium.webdriver import ActionChains, Keys

from isn.v1.evidence_pb2 import Evidence, QueuePairSample, Usage
from isn.v1.flow_pb2 import Intent
from isn_controller.southbound.snmp import mib
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.file import dump_topology, load_topology
from tests.support import snmp_routers
from tests.support.bridges import Bridges
from tests.support.browser import browser, texts
from tests.support.clients import PAIRS, Operator, connection, session
from tests.support.fabrics import clos, with_down
from tests.support.page import check_fit, check_page, find, tile
from tests.support.processes import daemon, eventually

pytestmark = pytest.mark.slow
LINE_BPS = 25e6


@pytest.fixture(scope="module")
def chromium():
    with browser() as chromium:
        yield chromium


@pytest.fixture(scope="class")
def rig(tmp_path_factory, chromium):
    folder = tmp_path_factory.mktemp("page")
    fabric = with_down(Fabric(load_topology("leaf-spine-8")), "leaf1:8")
    (file := folder / "fabric.yaml").write_text(dump_topology(fabric.topology))
    with (
        Bridges(folder, file) as bridges,
        daemon(file, "--http", "127.0.0.1:0", "--lease", 600) as process,
        grpc.insecure_channel(process.address) as channel,
    ):
        bridges.limit_routes("leaf2", 1)
        bridges.connect(process.openflow, names=["leaf1", "spine1"])
        (operator := Operator(process.address)).call("Submit", intents=PAIRS)
        chromium.get(process.url)
        yield SimpleNamespace(bridges=bridges, process=process, channel=channel, operator=operator)


def press(chromium, *keys):
    ActionChains(chromium).send_keys(*keys).perform()


def focused(chromium):
    """In one call, since the page may replace the element between two."""
    return " ".join(chromium.execute_script("return document.activeElement.innerText").split())


class TestEightHosts:
    """One link is marked down, and leaf2 has no room for its routes. Each test breaks more."""

    def test_partly_connected_then_refusing_routes_then_drained(self, rig, chromium):
        eventually(lambda: texts(chromium, "figcaption b") == ["Measured load"])
        shown = check_page(chromium, rig.operator.status)
        assert "switch leaf2 is not connected" in shown
        assert "link leaf1:8 - spine4:1 is marked down in the topology" in shown
        assert tile(chromium, "switches") == ("2 of 6 switches forwarding 4 concerns", "bad")
        assert "no counters" in texts(chromium, "#legend")[0]
        assert "leaf2:1 → h5:eth0: no counters" in texts(chromium, "line")

        rig.bridges.connect(rig.process.openflow, names=["leaf2", "spine2", "spine3", "spine4"])
        refusing = "5 of 6 switches forwarding 1 concern", "bad"
        eventually(lambda: tile(chromium, "switches") == refusing)
        eventually(lambda: "4 fallen back" in tile(chromium, "flows")[0])
        assert "switch leaf2 refused its routes" in check_page(chromium, rig.operator.status)[0]
        assert texts(chromium, "g:has(.absent) text") == ["leaf2"]

        rig.operator.call("Drain", target="spine2")
        eventually(lambda: tile(chromium, "links")[0].startswith("13 of 16"))
        assert "2 links of spine2 are drained" in check_page(chromium, rig.operator.status)

    def test_a_halved_job_has_its_verdict_and_keeps_the_focus_as_it_rises(self, rig, chromium):
        def report():
            seconds = 2 + time.monotonic() - began
            sent = {"observed_seconds": seconds, "sent_bytes": round(seconds * LINE_BPS / 2 / 8)}
            waits = {"busy_seconds": seconds, "backlogged_seconds": seconds}
            ask(evidence=Evidence(flows=[Usage(id=job, **sent, **waits) for job in jobs]))
            return texts(chromium, "#jobs td:first-child")

        jobs = {"rival": "h1", "train": "h2"}
        with session(rig.channel) as ask:
            ends = {"dst": "h3", "src_port": 1, "dst_port": 1, "ack_ratio": 0}
            ask(intents=[Intent(id=job, job=job, src=src, **ends) for job, src in jobs.items()])
            eventually(lambda: texts(chromium, "#jobs td:first-child") == ["j", "rival", "train"])
            chromium.execute_script("document.querySelector('#jobs [data-key=train] a').focus()")
            began = time.monotonic()
            eventually(lambda: report()[-1] == "j")
            assert focused(chromium) == "train"
            (cause,) = rig.operator.explain("train")["causes"]
            assert "leaf1:3 -> h3:eth0" in cause["text"] and "job rival at 12.5M" in cause["text"]
            assert texts(chromium, "#jobs [data-key=train] td")[1] == f"bottleneck {cause['text']}"

            press(chromium, Keys.ENTER)
            eventually(lambda: report() and focused(chromium) == "job train")
            assert texts(chromium, ".findings li")[0].startswith(f"{cause['text']} Cost: about 50%")
            assert "12.5Mbps" in texts(chromium, "#detail .flows td")
            check_fit(chromium)
            press(chromium, Keys.ESCAPE)
            eventually(lambda: texts(chromium, "#detail") == [""] and focused(chromium) == "train")

    def test_a_roce_job_that_has_died_is_found_and_explained(self, rig, chromium):
        ages = "seconds_since_sample", "seconds_since_sent", "seconds_since_received"
        stuck = {"path_mtu": 4096, "observed_seconds": 60, "ended": True} | dict.fromkeys(ages, 0.2)
        last = [
            QueuePairSample(id="8", send_psn=500, receive_psn=7, seconds_since_failed=0.1, **stuck),
            QueuePairSample(id="9", send_psn=7, receive_psn=400, **stuck),
        ]
        with session(rig.channel, agent="dying") as ask:
            ask(intents=connection("died", 8), evidence=Evidence())
            eventually(lambda: all(flow["path"] for flow in rig.operator.flows(["died"])))
            ask(withdrawn=["8", "9"])
            ask(evidence=Evidence(queue_pairs=last, last=True))
        eventually(lambda: "job died had 1 queue pair fail" in texts(chromium, "#attention")[0])
        assert "h1:eth0/8 to h2:eth0) failed" in find(chromium, "DIE", "job died")
        assert texts(chromium, "#summary b") == [rig.operator.explain("died")["verdict"]]
        check_fit(chromium)

    def test_flows_with_no_way_through_are_not_said_to_be_on_ecmp(self, rig, chromium):
        rig.bridges.ofctl("mod-port", "leaf1", 4, "down")
        eventually(lambda: "1 with no way through 3 fallen back" in tile(chromium, "flows")[0])
        cut_off = "job j has 1 flow with no way through: the link of h4:eth0 is down"
        eventually(lambda: cut_off in texts(chromium, "#attention li"))
        find(chromium, "j", "job j")
        assert texts(chromium, ".flows td")[:3] == ["h4:eth0", "h8:eth0", "no way through"]
        check_fit(chromium)

    def test_frozen_switches_leave_nothing_that_looks_measured(self, rig, chromium):
        rig.bridges.daemon.send_signal(signal.SIGSTOP)
        eventually(lambda: "switch leaf1 has stopped answering" in texts(chromium, "#attention li"))
        eventually(lambda: tile(chromium, "load")[0] == "unknown load on the fullest link")
        eventually(lambda: tile(chromium, "switches")[0].startswith("0 of 6"))
        assert "links in an unknown state" in tile(chromium, "links")[0]
        assert texts(chromium, "figcaption") == ["Planned load computed, not measured"]
        assert rig.operator.links()["links"][0]["measured_bps"] == [None, None]
        check_fit(chromium)

    def test_a_paused_page_says_that_the_controller_has_died(self, rig, chromium):
        chromium.find_element("id", "paused").click()
        banner = chromium.find_element("id", "lost")
        assert not banner.is_displayed()
        rig.process.send_signal(signal.SIGTERM)
        assert rig.process.wait(60) == 0
        eventually(banner.is_displayed)
        chromium.execute_script("location.hash = 'job=train'")
        eventually(lambda: "until the controller answers" in texts(chromium, "#detail")[0])
        check_fit(chromium)


def test_1024_hosts_of_8_rails_with_counters_from_a_few_routers(tmp_path, chromium):
    fabric = clos(leaves=256, spines=32, hosts_per_leaf=32, rails=8)
    read = ["leaf100", "leaf193", "leaf194"]
    options = "--snmp", snmp_routers.write_credentials(tmp_path), "--snmp-interval", "0.5s"
    with ExitStack() as stack:
        fabric, routers = stack.enter_context(snmp_routers.serving(fabric, names=read))
        routers["leaf194"].set_rate(mib.IF_HC_OUT_OCTETS, "40", 120e9 / 8)
        routers["leaf100"].down.add("50")
        (file := tmp_path / "fabric.yaml").write_text(dump_topology(fabric.topology))
        process = stack.enter_context(daemon(file, "--http", "127.0.0.1:0", *options))
        operator = Operator(process.address)
        ring = [
            Intent(id=str(n), job="ring", src=f"h{n + 1}:eth1", dst=f"h{(n + 32) % 1024 + 1}:eth1")
            for n in range(1024)
        ]
        operator.call("Submit", intents=ring)
        operator.call("Drain", target="spine3")
        chromium.get(process.url)
        eventually(lambda: "leaf194:40" in tile(chromium, "load")[0])
        shown = check_page(chromium, operator.status)
        assert "link leaf100:50 - spine18:100 is down" in shown
        assert tile(chromium, "routers")[0].startswith("3 of 3 routers answer SNMP 285 not")
        assert [each for each in shown if "drained" in each] == ["256 links of spine3 are drained"]
        drains = [each for each in texts(chromium, "#events .name") if "drained" in each]
        assert drains == ["an operator has drained spine3: 256 links are drained"]
        named = set(" ".join(texts(chromium, "svg title")).replace(": ", " ").split())
        assert named >= set(fabric.port_names)

        host = find(chromium, "h777", "host h777")
        assert "h777:eth1 leaf194:9 up 0% 0%" in host and "leaf195:9 unknown unknown" in host
        assert texts(chromium, "#detail .jobs td:first-child") == ["ring"]
        check_fit(chromium)
        assert "leaf194:40 spine8:194 up 100%" in find(chromium, " LEAF194:40 ", "link leaf194:40")
        assert texts(chromium, "#detail .jobs td:first-child") == ["ring"]
        press(chromium, "/", "pine3")
        eventually(lambda: texts(chromium, "#results a")[:2] == ["spine3", "spine30"])
        press(chromium, Keys.DOWN, Keys.ENTER)
        eventually(lambda: focused(chromium).startswith("switch spine3 "))
        assert texts(chromium, "#detail h3")[0] == "Links the worst 100 of 256"
        check_fit(chromium)
