"""NCCL jobs and captures in a live lab with RoCE NICs. tests/lab/planting.py has its faults.

There, `lab.run` and `lab.start` enter the guest. `lab.output` and `lab.spawn` stay outside it, at
the host's end of its cable, where programs are much quicker.
"""

import json
import os
import select
import subprocess
import tempfile
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

from isn_controller.topology.fabric import Fabric
from isn_controller.topology.file import load_topology
from isn_lab.testbed.services import TOPOLOGY_FILE
from tests.support import manual
from tests.support.processes import BIN, eventually, started


class NcclJob:
    def __init__(self, process, log):
        self.process = process
        self.said = Path(log.name).read_text

    def turn(self):
        """Return the oldest turn that is not yet read, or None once the job has died."""
        line = self.process.stdout.readline()
        return json.loads(line) if line else None

    def await_turn(self, seconds=90):
        """Wait until a turn ends, which shows that every connection works."""
        output = self.process.stdout.fileno()
        while select.select([output], [], [], 0)[0]:
            assert os.read(output, 1 << 16), self.said()
        assert select.select([output], [], [], seconds)[0], "the job is stuck"


@contextmanager
def nccl_job(lab, workload="nccl-ring", mode="isn", *options, **variables):
    """Run a job until the block ends, which begins after its first turn.

    A dead link kills it only with a low NCCL_IB_RETRY_CNT: Soft-RoCE takes NCCL's 7 as no limit.
    """
    command = ["job", "--dir", lab.folder, "--workload", workload, "--mode", mode, "--json"]
    with tempfile.NamedTemporaryFile() as log:
        streams = {"stdout": subprocess.PIPE, "stderr": log}
        with started("isn-lab", *command, *options, env=os.environ | variables, **streams) as job:
            running = NcclJob(job, log)
            assert running.turn(), running.said()
            yield running


@contextmanager
def capturing(lab):
    """Give a dictionary that ends up holding the RoCE bytes that each switch port sent meanwhile.

    Its keys are (source NIC, destination NIC, source port).
    """
    fabric = Fabric(load_topology(f"/proc/{lab.state['pid']}/root{TOPOLOGY_FILE}"))
    nic_at = {address: str(fabric.nics[nic]) for address, nic in fabric.nic_at.items()}
    nodes, ports, places = lab.state["nodes"], {}, {}
    for port in fabric.ports:
        if port.node in fabric.switch_index:
            node = nodes[port.node]
            bridge = node["environment"].get("ISN_BRIDGE")
            ports[node["pid"], f"{bridge}-{port.name}" if bridge else port.name] = str(port)
            places[node["pid"]] = port.node
    captured = defaultdict(Counter)
    command = BIN / "python", Path(__file__).with_name("sniffer.py")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ExitStack() as stack:
        sniffers = {
            pid: stack.enter_context(lab.spawn(switch, *command, **pipes))
            for pid, switch in places.items()
        }
        for sniffer in sniffers.values():
            assert sniffer.stdout.readline() == "listening\n"
        yield captured
        for pid, sniffer in sniffers.items():
            for interface, src, dst, src_port, size in json.loads(sniffer.communicate()[0]):
                captured[nic_at[src], nic_at[dst], src_port][ports[pid, interface]] += size


def busy_links(lab):
    """Return the switches' ports by which the ring's data leaves for another switch."""
    senders = [
        flow
        for flow in lab.flows()
        if (flow["queue_pair"]["sent_pps"] or 0) > (flow["queue_pair"]["received_pps"] or 0)
    ]
    return sorted({port for flow in senders for port in (flow["path"] or [])[1:-1]})


def blamed(findings):
    """Return the ports whose links these findings call faulty."""
    kinds = "failed_link", "degraded_link", "stalled"
    return {port for finding in findings if finding["kind"] in kinds for port in finding["links"]}


def follow_bgp_guide(lab):
    """Stop the lab's own controller, and do as docs/bgp.md says in its place."""
    discover, controller = manual.commands("docs/bgp.md", "--snmp snmp.yaml")
    place = lab.state["nodes"]["leaf1"]["environment"]
    lab.kill_controller()
    start = (
        f"export ROUTERS={place['ISN_LAB_ROUTERS']} ISN_CONTROLLER={place['ISN_CONTROLLER']} "
        f"PATH={manual.ENVIRONMENT['PATH']} XDG_STATE_HOME={lab.folder}; "
        f"cd {lab.folder}; cp {place['ISN_SNMP']} snmp.yaml;"
    )
    lab.output(None, "sh", "-ec", f"{start} {discover}")
    script = f"{start} exec nice -n -10 {controller} 2>>controller.log"
    lab.enter_context(lab.spawn(None, "sh", "-ec", script))
    eventually(lambda: {link["state"] for link in lab.links() or ()} == {"up"})
