"""`isn-lab up` and `exec`."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.http import get, samples
from tests.support.live_lab import live_lab
from tests.support.processes import eventually, run

pytestmark = pytest.mark.lab

ODD = """
version: 1
switches: [{name: tor-a, dpid: 0xabc}, {name: tor-b}, {name: top, dpid: 7}]
hosts:
  - {name: gpu.one, nics: [{name: ens1, ip: 192.0.2.1}, {name: ens2, ip: 198.18.0.1}]}
  - {name: gpu.two, nics: [{name: ib0, ip: 192.0.2.77}]}
links:
  - {endpoints: ["gpu.one:ens1", "tor-a:swp1"], rate: 200Gbps}
  - {endpoints: ["gpu.one:ens2", "tor-b:1"], rate: 200Gbps}
  - {endpoints: ["tor-b:Ethernet1/1", "gpu.two:ib0"], rate: 100Gbps}
  - {endpoints: ["tor-a:swp51", "top:e1-1"], rate: 400Gbps}
  - {endpoints: ["tor-a:swp52", "top:e1-2"], rate: 400Gbps}
  - {endpoints: ["tor-a:swp53", "top:e1-3"], rate: 400Gbps, down: true}
  - {endpoints: ["tor-b:swp51", "top:1"], rate: 400Gbps}
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    (folder / "odd.yaml").write_text(ODD)
    with live_lab(folder, folder / "odd.yaml") as lab:
        yield lab


def test_exec_has_the_callers_folder_environment_input_and_status(lab, tmp_path):
    script = 'read word; echo $word $COLOUR $(pwd); test -S "$ISN_AGENT" && exit 7'
    options = {"cwd": tmp_path, "env": os.environ | {"COLOUR": "red"}, "input": "hello\n"}
    done = lab.run("gpu.one", "sh", "-c", script, **options)
    assert (done.returncode, done.stdout) == (7, f"hello red {tmp_path}\n")
    assert {"ens1", "ens2"} < set(lab.output("gpu.one", "ls", "/sys/class/net").split())


def test_exec_passes_signals_on(lab):
    script = "trap 'exit 9' TERM; echo set; while :; do sleep 0.05; done"
    with lab.start("gpu.two", "sh", "-c", script, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(60) == 9


@pytest.mark.parametrize(("source", "crosses"), [("192.0.2.1", True), ("198.18.0.1", False)])
def test_each_nic_carries_its_own_traffic_at_its_scaled_rate(lab, source, crosses):
    with lab.start(
        "gpu.two", "iperf3", "-s", "-1", "--forceflush", stdout=subprocess.PIPE
    ) as server:
        server.stdout.readline()
        with lab.counting() as sent:
            report = lab.output("gpu.one", "iperf3", "-c", "192.0.2.77", "-B", source, "-Jt", 1)
    assert 6e6 < json.loads(report)["end"]["sum_received"]["bits_per_second"] < 12.5e6
    assert (sent["top:1"] > 500_000) == crosses


def test_the_page_is_reached_from_outside_and_shows_the_load_that_is_sent(lab):
    def load():
        metrics = samples(get(lab.state["page"] + "metrics")[1])
        return metrics.get(("isn_link_utilization_ratio", "gpu.two:ib0", "tor-b:2"), 0)

    serving = ["iperf3", "-s", "-1", "-p", 5202, "--forceflush"]
    with lab.spawn("gpu.two", *serving, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        sending = ["iperf3", "-c", "192.0.2.77", "-p", 5202, "-u", "-b", "6M", "-t", 30]
        with lab.spawn("gpu.one", *sending, stdout=subprocess.DEVNULL):
            eventually(lambda: 0.45 < load() < 0.55)  # of 12.5 Mbit/s
    assert "Measured load" in get(lab.state["page"])[1]


def test_mistakes_get_plain_errors(lab, tmp_path):
    assert "did you mean gpu.one?" in lab.run("gpu.on", "true").stderr
    assert "cannot run nonesuch" in lab.run("gpu.one", "nonesuch").stderr
    assert "already up" in run("isn-lab", "up", "--dir", lab.folder).stderr
    assert "no lab is up" in run("isn-lab", "exec", "--dir", tmp_path, "h1", "--", "true").stderr


def test_a_missing_program_is_named_with_its_package():
    done = run("isn-lab", "demo", env=os.environ | {"PATH": "/nonexistent"})
    assert done.returncode == 1 and "apt-get install openvswitch-switch mininet" in done.stderr


def members(namespace):
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            if os.readlink(entry / "ns/pid") == namespace:
                found.append(entry.name)
        except OSError:
            continue
    return found


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_behind(lab, tmp_path, number):
    def machine():
        files = ("/proc/mounts", "/proc/sys/fs/file-max", "/proc/sys/net/core/wmem_max")
        return socket_names(), sorted(os.listdir("/run")), [Path(f).read_text() for f in files]

    def socket_names():
        return sorted(os.listdir("/sys/class/net"))

    before = machine()
    with live_lab(tmp_path, lab.folder / "odd.yaml") as doomed:
        namespace = os.readlink(f"/proc/{doomed.state['pid']}/ns/pid")
        doomed.output("gpu.one", "sh", "-c", "setsid sleep 600 >/dev/null 2>&1 &")
        assert len(members(namespace)) > 8
        doomed.process.send_signal(number)
        assert doomed.process.wait(60) == (0 if number == signal.SIGINT else -9)
        eventually(lambda: not members(namespace))
    assert machine() == before
    assert {path.suffix for path in tmp_path.iterdir()} == {".log"}
