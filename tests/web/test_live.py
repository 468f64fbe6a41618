"""The real daemon and Open vSwitch, watched by Chromium and by Prometheus."""

import json
import os
import re
import socket
import ssl
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace
from urllib.error import URLError
from urllib.parse import urlencode

import pytest
import yaml

from isn.v1.flow_pb2 import Intent
from isn_common.tls import Credentials
from isn_controller.drawing.colours import FAILED, MISWIRED, load_colour
from isn_controller.errors import InputError
from isn_controller.state.etcd import EtcdStore
from tests.support.bridges import Bridges
from tests.support.browser import browser, texts
from tests.support.clients import PAIRS, Operator, certificate
from tests.support.etcd import Etcd
from tests.support.http import get, samples
from tests.support.page import tile
from tests.support.processes import BIN, ROOT, daemon, eventually, free_port, run, started

HOSTILE = "<script>ran=1</script>\"'><img src=x onerror=ran=1> &amp;#%+é"
MONITORING = ROOT / "deploy/monitoring"
WITH_TOOLS = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}


def promtool(*arguments, **options):
    done = run("/usr/bin/env", "promtool", *arguments, env=WITH_TOOLS, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def prometheus(folder, port, targets):
    """Run the shipped configuration, faster."""
    settings = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    settings["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    settings["rule_files"] = [str(MONITORING / name) for name in settings["rule_files"]]
    settings["scrape_configs"][0]["static_configs"][0]["targets"] = targets
    (file := folder / "prometheus.yml").write_text(yaml.safe_dump(settings))
    options = [f"--config.file={file}", f"--storage.tsdb.path={folder}/data"]
    options += [f"--web.listen-address=127.0.0.1:{port}", "--log.level=error"]
    return started("/usr/bin/env", "prometheus", *options, env=WITH_TOOLS)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder, http, port = tmp_path_factory.mktemp("web"), f"127.0.0.1:{free_port()}", free_port()
    with (
        prometheus(folder, port, [http]),
        Bridges(folder, "leaf-spine-8") as bridges,
        daemon("leaf-spine-8", "--http", http, "--log-format", "json") as process,
        browser() as chromium,
    ):
        operator, before = Operator(process.address), get(process.url)[1]
        chromium.get(process.url)
        bridges.connect(process.openflow)
        hostile = Intent(id=HOSTILE, job=HOSTILE, src="h5", dst="h1", src_port=5, dst_port=9)
        operator.call("Submit", intents=[*PAIRS, hostile])
        paths = {flow["src"]: flow["path"] for flow in operator.settled(5)}
        yield SimpleNamespace(
            bridges=bridges,
            process=process,
            operator=operator,
            chromium=chromium,
            paths=paths,
            before=before,
            prometheus=f"http://127.0.0.1:{port}/api/v1",
            scrape=lambda: samples(get(process.url + "metrics")[1]),
        )


def lines(rig):
    """Return, by the port that it leaves, each line's words, colour and whether it is faded."""
    script = """return [...document.querySelectorAll("svg line")].map(line => [line.textContent,
        line.getAttribute("stroke"), getComputedStyle(line).strokeOpacity < 1])"""
    return {
        title.split()[0]: SimpleNamespace(text=title.partition(": ")[2], colour=colour, faded=faded)
        for title, colour, faded in rig.chromium.execute_script(script)
    }


def test_the_links_that_carry_packets_are_coloured_and_no_others(rig):
    assert "There are no counters, since no switch is connected" in rig.before
    packet = "eth(src=2:0:0:0:0:1,dst=2:0:0:0:0:2),eth_type(0x0800),ipv4(src={},dst={},proto=17"
    fabric = rig.bridges.fabric
    packet = packet.format(*(fabric.addresses[fabric.nic(host)] for host in ("h1", "h5")))
    packets = [f"{packet},tos=0,ttl=64,frag=no),udp(src=1,dst=4791)", "--len", 1400] * 90

    def coloured():
        rig.bridges.tool("ovs-appctl", "netdev-dummy/receive", "leaf1-1", *packets)
        return {port for port, line in lines(rig).items() if line.colour != load_colour(0)}

    eventually(lambda: coloured() == set(rig.paths["h1:eth0"]))
    assert texts(rig.chromium, "figcaption b") == ["Measured load"]


def test_choosing_a_job_shows_its_paths_and_its_name_stays_text(rig):
    chromium, path = rig.chromium, rig.paths["h5:eth0"]
    eventually(lambda: texts(chromium, "#jobs td a") == ["j", HOSTILE])
    chromium.find_elements("css selector", "#jobs td a")[1].click()
    eventually(lambda: " → ".join(path[1:]) in texts(chromium, "#detail td"))
    assert texts(chromium, "#detail h2") == [f"job {HOSTILE}"]
    chromium.execute_script(
        "document.body.dispatchEvent(new Event('pointerover', {bubbles: true}))"
    )
    assert {port for port, line in lines(rig).items() if not line.faded} == set(path)
    assert f"job {HOSTILE} has its first flows" in texts(chromium, "#events td")
    chromium.find_element("css selector", "#search input").send_keys("<script")
    eventually(lambda: texts(chromium, "#results a") == [HOSTILE])
    chromium.find_element("xpath", "//*[name()='text' and .='h5']").click()
    eventually(lambda: HOSTILE in texts(chromium, "#detail .flows td"))
    chromium.execute_script("location.hash = 'show=<img src=x>'")
    eventually(lambda: texts(chromium, "#detail h2") == ["<img src=x>"])
    assert len(texts(chromium, "script, img")) == 1 and not chromium.get_log("browser")


@pytest.mark.slow
def test_a_cut_link_and_swapped_cables_reach_the_page_the_metrics_and_the_log(rig):
    rig.bridges.ofctl("mod-port", "leaf2", 4, "down")
    swap = [("leaf1-7", "spine4-1"), ("leaf1-8", "spine3-1")]
    ends = [*swap, *(pair[::-1] for pair in swap)]
    rig.bridges.vsctl(
        *(w for a, b in ends for w in f"-- set Interface {a} options:peer={b}".split())
    )
    wrong = "leaf1:7 is miswired: it leads to spine4:1, not spine3:1"
    expected = {wrong, "link h8:eth0 - leaf2:4 is down"}
    eventually(lambda: expected <= set(texts(rig.chromium, "#attention li")))
    assert tile(rig.chromium, "links")[1] == "bad"
    drawn = lines(rig)
    assert drawn["leaf1:7"].colour == MISWIRED and drawn["leaf1:7"].text.startswith("miswired")
    assert (drawn["leaf2:4"].colour, drawn["leaf2:4"].text) == (FAILED, "down")
    eventually(lambda: ("isn_port_miswired", "spine3:1", "leaf1:7") in rig.scrape())
    assert rig.scrape()["isn_link_out_of_service", "leaf2:4", "h8:eth0", "down"] == 1
    log = [json.loads(line) for line in rig.process.said().splitlines()]
    for fields in (
        {"event": "link_state", "port": "h8:eth0", "peer": "leaf2:4", "state": "down"},
        {"event": "cabling_wrong", "port": "leaf1:7", "level": "warning"},
        {"event": "switch_connected", "switch": "spine2", "version": 1},
        {"event": "job_began", "job": HOSTILE},
    ):
        assert any(fields.items() <= line.items() for line in log), fields


def test_promtool_accepts_the_metrics_and_the_rules_and_they_agree(rig):
    text = get(rig.process.url + "metrics")[1]
    promtool("check", "metrics", input=text)
    promtool("check", "config", MONITORING / "prometheus.yml")
    promtool("test", "rules", ROOT / "tests/web/alerts.yml")
    offered = {*re.findall(r"# TYPE (\S+)", text), *(name for name, *_ in samples(text))}
    assert set(re.findall(r"isn_\w+", (MONITORING / "alerts.yml").read_text())) <= offered
    assert samples(text)["isn_jobs",] == 2 and "ran=1" not in text


def test_prometheus_answers_every_query_of_the_dashboard_with_data(rig):
    def answer(query):
        query = query.replace("$fabric", "main").replace("$__rate_interval", "1m")
        with suppress(URLError):
            status, text = get(f"{rig.prometheus}/query?{urlencode({'query': query})}")
            assert status in (200, 503), text
            found = json.loads(text)["data"]["result"] if status == 200 else []
            return [value for each in found if (value := each["value"][1]) != "NaN"]

    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    for target in (target for panel in panels for target in panel["targets"]):
        eventually(lambda: answer(target["expr"]))  # noqa: B023
    eventually(lambda: answer(panels[4]["targets"][0]["expr"]) == ["2"])
    (group,) = json.loads(get(f"{rig.prometheus}/rules")[1])["data"]["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}


def test_it_only_reads_and_bad_requests_leave_no_mark(rig):
    url = rig.process.url
    assert get(url + "healthz") == (200, "alive\n") and get(url + "readyz") == (200, "leading\n")
    assert [get(url, method="POST")[0], get(url + "../logs.py")[0]] == [405, 404]
    assert get(url, headers={"Host": "rebound.example"})[0] == 403
    assert get(url, headers={"Host": "localhost:1"})[0] == 200
    assert get(f"{url}search?name={'x' * 600}")[0] == 400
    for junk in (b"\x16\x03\x01\x00\xff\r\n\r\n", b"GET /" + b"x" * 20_000 + b" HTTP/1.1\r\n\r\n"):
        with socket.create_connection(url.split("/")[2].split(":"), 30) as sock:
            sock.sendall(junk)
            assert b" 400 " in sock.recv(100)
    assert "traceback" not in rig.process.said()


def test_a_report_keeps_a_jobs_name_as_text(rig, tmp_path):
    (tmp_path / "flows.csv").write_text("job,src,dst\n<script>ran=1</script>,h1,h5\nb,h2,h5")
    options = ["--flows", tmp_path / "flows.csv", "--report", tmp_path / "r.html", "--seeds", 2]
    assert run("isn", "plan", "--topology", "leaf-spine-8", *options).returncode == 0
    rig.chromium.get((tmp_path / "r.html").as_uri())
    assert "<script>ran=1</script>" in texts(rig.chromium, "td")
    assert not texts(rig.chromium, "script") and len(lines(rig)) == 32


@pytest.mark.slow
def test_a_standby_under_tls_says_what_it_is_to_those_with_certificates(tmp_path):
    own = certificate(tmp_path, "controller", "127.0.0.1")
    viewer, switch = certificate(tmp_path, "viewer", "v"), certificate(tmp_path, "switch", "leaf1")
    seer, stranger = (Credentials.read(each).context(server=False) for each in (viewer, switch))
    nobody, roles = ssl.create_default_context(cafile=f"{own}/ca.pem"), []
    with ExitStack() as stack:
        etcd = stack.enter_context(Etcd(tmp_path))
        with closing(EtcdStore(etcd.url, None)) as leader:
            leader.campaign("other:1", roles.append)
            eventually(lambda: roles)
            options = ["--state", etcd.url, "--tls", own, "--http", "127.0.0.1:0"]
            url = (process := stack.enter_context(daemon("leaf-spine-8", *options))).url
            assert [get(url + route, nobody)[0] for route in ("healthz", "readyz")] == [200, 503]
            for route in ("", "metrics", "job?name=j", "place?name=h1", "search?name=h"):
                assert [get(url + route, c)[0] for c in (nobody, stranger, seer)] == [403, 403, 200]
            eventually(lambda: "The leader's API is at other:1" in get(url, seer)[1])
            assert "This controller is a standby" in get(url, seer)[1]
            assert samples(get(url + "metrics", seer)[1])["isn_leader",] == 0
        eventually(lambda: get(url + "readyz", nobody)[0] == 200)
        eventually(lambda: "is a standby" not in get(url, seer)[1])
        with pytest.raises(InputError, match="not host:NAME or operator:NAME"):
            Operator(process.address, viewer).call("Disable")


def test_it_goes_beyond_loopback_only_when_told_to():
    anywhere = ["--listen", "127.0.0.1:0", "--openflow", "127.0.0.1:0", "--http", "0.0.0.0:0"]
    done = run("isn", "controller", "--topology", "leaf-spine-8", *anywhere)
    assert done.returncode == 2 and "--tls" in done.stderr and "Traceback" not in done.stderr
