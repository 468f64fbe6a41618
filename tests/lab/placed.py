"""A job that is run where `isn place` says. Tests and benchmarks share it."""

import json
import subprocess
from contextlib import ExitStack

from isn_lab.testbed.services import TOPOLOGY_FILE
from tests.lab.flows import isn
from tests.support.processes import BIN, eventually

RATE, COMPUTE_SECONDS, SENT_BYTES = "10Mbps", 0.3, 1_000_000
_RANK = """
import sys, time, numpy, synccl
rank, size, steps = map(int, sys.argv[2:5])
gradients = numpy.ones(round({SENT_BYTES} / 4 / (2 - 2 / size)), numpy.float32)
with synccl.Communicator(rank, size, sys.argv[1]) as comm:
    for step in range(2 + steps):
        began = time.monotonic()
        time.sleep({COMPUTE_SECONDS})
        assert comm.all_reduce(gradients.copy())[-1] == size
        if step >= 2:
            print(time.monotonic() - began)
"""


def advice(lab, *options):
    text = f"version: 1\npattern: ring\nbytes: {SENT_BYTES}\ncompute: {COMPUTE_SECONDS}s"
    (profile := lab.folder / "profile.yaml").write_text(text)
    done = isn(lab, "place", "--topology", TOPOLOGY_FILE, "--profile", profile, "--json", *options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def step_seconds(lab, hosts, steps):
    """Run a ring all-reduce in the order given, with a timed wait for compute."""
    leaf, slot = divmod(int(hosts[0][1:]) - 1, 4)
    script, root = _RANK.format_map(globals()), f"10.0.{leaf + 1}.{slot + 1}:29600"
    command = [
        "env",
        "ISN_JOB=placed",
        "SYNCCL_RING=rank",
        "SYNCCL_ALGORITHM=ring",
        BIN / "python",
        "-c",
        script,
        root,
    ]
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(
                lab.spawn(host, *command, rank, len(hosts), steps, stdout=subprocess.PIPE)
            )
            for rank, host in enumerate(hosts)
        ]
        printed = [rank.communicate(timeout=120)[0] for rank in ranks]
        assert not any(rank.returncode for rank in ranks)
    eventually(lambda: not lab.flows())
    return list(map(float, printed[0].split()))
