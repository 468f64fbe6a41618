"""Real verbs on Soft-RoCE. The targets for speed are in benchmarks/nccl.py.

test_bgp.py cuts a link under a job. The static routers here lose what the far leaf sends to it.
"""

import json
import os
import signal
import subprocess
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest

from isn_lab.nccl.jobs import SHIM
from isn_lab.nccl.patterns import MESSAGE_BYTES
from tests.lab import planting
from tests.lab.flows import fabric
from tests.lab.test_live import members
from tests.support import manual
from tests.support.live_lab import live_lab
from tests.support.processes import BIN, eventually, run_json
from tests.support.roce_lab import blamed, busy_links, capturing, nccl_job

pytestmark = pytest.mark.lab

UPLINKS = {f"leaf{leaf}:{port}" for leaf in (1, 2) for port in (5, 6, 7, 8)}
#: More than a queue pair's ACKs and credits come to in a turn.
DATA_BYTES = 100_000


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    options = "--nics", "roce", "--fabric", "routed"
    with live_lab(tmp_path_factory.mktemp("roce"), "leaf-spine-8", *options) as lab:
        yield lab


def steered_paths(flows):
    """Return the switch ports of each steered queue pair, as a capture would name it."""
    return {
        (flow["src"], flow["dst"], flow["src_port"]): set(flow["path"][1:])
        for flow in flows
        if (flow["dst_port"], flow["mechanism"]) == (4791, "steer") and flow["path"]
    }


def carrying_data(captured):
    return {key: set(sent) for key, sent in captured.items() if max(sent.values()) > DATA_BYTES}


def check_ring(lab):
    with capturing(lab) as captured:
        enough = sum(lab.sent_bytes().values()) + 8 * 3 * 3 * MESSAGE_BYTES  # three, on each hop
        eventually(lambda: sum(lab.sent_bytes().values()) > enough)
    senders = carrying_data(captured)
    assert len(senders) == 8, "the ring is incomplete"
    uplinks = Counter(port for ports in senders.values() for port in ports & UPLINKS)
    assert uplinks == Counter(UPLINKS), "an uplink is shared"
    flows = json.loads(lab.run("leaf1", BIN / "isn", "flows", "--json").stdout)["flows"]
    assert {flow["job"] for flow in flows} == {"nccl-ring"}, "the job is not known"
    paths = {(f["src"], f["dst"], f["src_port"]): set((f["path"] or [])[1:]) for f in flows}
    assert {key: set(sent) for key, sent in captured.items()} == paths
    assert senders.keys() <= steered_paths(flows).keys()


def test_nccls_packets_take_their_planned_links(lab):
    with nccl_job(lab):
        check_ring(lab)
    eventually(lambda: not lab.flows())


@pytest.mark.parametrize(
    ("program", "port", "queue_pairs"),
    [
        ("ib_write_bw -q 4 -x $ISN_LAB_GID_INDEX -u 20 -n 12", 18515, 4),
        ("ibv_rc_pingpong -g $ISN_LAB_GID_INDEX -e -s 8192 -n 100", 18516, 1),
    ],
)
def test_debians_verbs_programs_are_steered_unchanged(lab, program, port, queue_pairs):
    line = f"LD_PRELOAD={SHIM} exec {program} -d $ISN_LAB_RDMA_DEVICE -p {port}"
    listening = f"until grep -q ':{port:04X} ' /proc/net/tcp /proc/net/tcp6; do sleep 0.2; done"
    planned = {}
    with capturing(lab) as captured, ExitStack() as stack:
        ends = [
            stack.enter_context(lab.start(host, "sh", "-c", script, stdout=subprocess.DEVNULL))
            for host, script in (("h5", line), ("h1", f"{listening}; {line} 10.0.2.1"))
        ]

        def have_ended():
            planned.update(steered_paths(lab.flows()))
            return all(end.poll() is not None for end in ends)

        eventually(have_ended)
    assert [end.returncode for end in ends] == [0, 0]
    sent = {key: ports for key, ports in carrying_data(captured).items() if key[0] == "h1:eth0"}
    assert sent == {key: ports for key, ports in planned.items() if key[0] == "h1:eth0"}
    assert len(set().union(*sent.values()) & UPLINKS) == queue_pairs


def test_the_same_check_fails_without_the_shim(lab):
    # One ring in a hundred hashes onto eight uplinks by luck.
    failure = pytest.raises(AssertionError, match=r"an uplink is shared|the job is not known")
    with nccl_job(lab, mode="ecmp"), failure:
        check_ring(lab)


def test_hosts_reach_each_other_over_the_fabric(lab):
    with lab.counting() as sent:
        assert lab.run("h2", "ping", "-c1", "-s4000", "10.0.2.3").returncode == 0
    assert sent["leaf2:3"] > 4000 and sent["leaf1:2"] > 4000


def test_exec_has_the_callers_folder_streams_and_status(lab, tmp_path):
    (tmp_path / "in").write_text("file ")
    script = "cat in -; echo $ISN_LAB_RDMA_DEVICE $ISN_LAB_GID_INDEX $MINE >&2; echo x >out; exit 7"
    environment = os.environ | {"MINE": "kept"}
    done = lab.run("h3", "sh", "-c", script, input="input", cwd=tmp_path, env=environment)
    assert (done.returncode, done.stdout, done.stderr) == (7, "file input", "rxe2 1 kept\n")
    assert (tmp_path / "out").read_text() == "x\n"
    assert "cannot run nonesuch" in lab.run("h3", "nonesuch").stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_exec_ends_its_command(lab, number):
    with lab.start("h1", "sh", "-c", "echo $$; exec sleep 600", stdout=subprocess.PIPE) as process:
        pid = process.stdout.readline().strip()
        process.send_signal(number)
        assert process.wait(60) == (-9 if number == signal.SIGKILL else 128 + number)
    eventually(lambda: lab.run("h1", "test", "-e", f"/proc/{pid}").returncode)


def test_the_tutorial_ends_with_the_dead_link_that_killed_the_job(lab):
    """It leaves that link dead, so no test that sends may come after it."""
    up, ecmp, endless, flows, explain, fault, ask = manual.commands("docs/tutorial.md", "isn-lab")
    assert up == "isn-lab up --nics roce --fabric routed --dir /tmp/lab"  # as the fixture has done
    assert endless == "NCCL_IB_RETRY_CNT=1 isn-lab job --dir /tmp/lab --mode isn"  # as below
    assert manual.in_lab(lab, [ecmp]).endswith("Mbit/s (emulated)\n")
    with nccl_job(lab, NCCL_IB_RETRY_CNT="1") as job:
        eventually(lambda: len(busy_links(lab)) == 16)
        output = manual.in_lab(lab, [flows, explain])
        assert all(uplink in output for uplink in UPLINKS) and "\nnccl-ring: " in output
        manual.in_lab(lab, [fault])
        assert job.process.wait(60), "the job has not failed"
    eventually(lambda: not lab.flows())
    verdict, _, causes = manual.in_lab(lab, [ask]).partition("Causes\n")
    assert verdict.startswith("nccl-ring: The job ended") and "A link has failed" in verdict
    assert causes.startswith("- Link leaf1:5 - spine1:1 carries nothing"), causes
    answer = lab.ask("explain nccl-ring 10")
    assert answer["verdict"] == "failed_link" and answer["causes"][0]["queue_pairs"]
    assert blamed(answer["causes"]) <= set(planting.cable(lab, "leaf1:5"))
    assert "job nccl-ring stopped: Link" in lab.output("leaf1", BIN / "isn", "status")


def test_a_killed_lab_leaves_no_process(lab):
    namespace = os.readlink(f"/proc/{lab.state['pid']}/ns/pid")
    names = [Path(f"/proc/{pid}/comm").read_text() for pid in members(namespace)]
    assert "qemu-system-x86\n" in names
    lab.process.kill()
    eventually(lambda: not members(namespace))


def test_a_run_on_open_vswitch_reports_each_phase(tmp_path):
    options = "--nics roce --workload nccl-mixed --modes ecmp16 --seeds 1 --seconds 0.5"
    topology = fabric(tmp_path, "four-hosts")
    document = run_json("isn-lab", "run", "--topology", topology, *options.split())
    assert (document["nics"], document["versions"]["nccl"]) == ("roce", "2.32.7")
    (found,) = document["runs"]
    phases = found["phases_bps"]
    assert list(phases) == ["ring", "tree", "alltoall"] and found["drops"] == 0
    assert min(phases.values()) <= found["busbw_bps"] <= max(phases.values()) < 10e6
    on_the_wire = sum(found["link_load"][f"h{host}:eth0"] for host in (1, 2, 3, 4)) / 4
    assert found["line_rate_share"] == pytest.approx(on_the_wire, rel=0.2)
