"""NCCL jobs and captures in a live lab with RoCE NICs. tests/lab/planting.py has its faults.

There, `lab.run` and `lab.start` enter the guest. `lab.output` and `lab.spawn` stay outside it, at
the host's end of its cable, where programs are much quicker.
"""

import json
import os
import subprocess
import tempfile
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

from isn_controller.topology.fabric import Fabric
from isn_controller.topology.file import load_topology
from isn_lab.testbed.services import TOPOLOGY_FILE
from tests.support.processes import BIN, started


class NcclJob:
    def __init__(self, process, log):
        self.process = process
        self.said = Path(log.name).read_text

    def turn(self):
        """Return the oldest turn that is not yet read, or None once the job has died."""
        line = self.process.stdout.readline()
        return json.loads(line) if line else None


@contextmanager
def nccl_job(lab, workload="nccl-ring", mode="isn", *options, **variables):
    """Run a job until the block ends, which begins after its first turn.

    A dead link kills it after eight timeouts: 34 s, or 9 s with NCCL_IB_TIMEOUT="18".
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
