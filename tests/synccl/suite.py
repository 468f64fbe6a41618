"""PyTorch's own `distributed_test`, from its installed wheel, on three CPU ranks.

python -m tests.synccl.suite BACKEND [TEST ...] prints each test's outcome, as JSON.

The suite skips many tests unless the backend is named gloo, so the backend answers to that name
too. Tests of sub-groups, which it keeps for eight ranks, also run. It is imported once, and each
test's ranks are forked.
"""

import json
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import unittest
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path

RANKS = 3
#: Tests mostly sleep, in the suite's barrier on files.
AT_ONCE = 3
LIMIT_SECONDS = 120
FORK = multiprocessing.get_context("fork")


class AlsoGloo(str):
    __hash__ = str.__hash__

    def __eq__(self, other):
        return str(other) in ("gloo", str(self))

    def __ne__(self, other):
        return not self == other


def load(backend):
    global suite, common, Tests
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS), OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    common = import_module("torch.testing._internal.common_distributed")
    common.skip_if_small_worldsize = lambda test: test
    common.skip_if_no_gpu = unittest.skip("needs a GPU")
    common.skip_if_lt_x_gpu = lambda _, allow_cpu=False: unittest.skipIf(not allow_cpu, "GPUs")
    suite = import_module("torch.testing._internal.distributed.distributed_test")
    for module in ("torch._dynamo", "synccl.pytorch.creation"):
        import_module(module)  # or every rank would

    class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        pass

    os.environ["BACKEND"] = backend
    suite.BACKEND = AlsoGloo(backend)
    suite.PROFILING_SUPPORTED_BACKENDS.append(backend)
    suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append(backend)
    for backends in common.DistTestCases.backend_feature.values():
        if "gloo" in backends:
            backends.add(backend)
    names = [name for name in dir(Tests) if name.startswith("test_")]
    return [name for name in names if not hasattr(getattr(Tests, name), "__unittest_skip__")]


def rank(number, name, folder, pipe):
    signal.alarm(LIMIT_SECONDS)
    with open(f"{folder}/log-{number}", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    Tests._run(number, name, f"{folder}/store", pipe)


def outcome(name):
    """Return "passed", "skipped", or the end of what the ranks that failed printed."""
    with tempfile.TemporaryDirectory() as folder:
        for part in ("barrier", "test_dir", "init_dir"):
            os.mkdir(f"{folder}/{part}")
        os.environ["TEMP_DIR"] = folder
        suite.INIT_METHOD = os.environ["INIT_METHOD"] = f"file://{folder}/init_dir/store"
        pipes = [FORK.Pipe() for _ in range(RANKS)]
        ranks = [
            FORK.Process(target=partial(rank, number, name, folder, theirs))
            for number, (_, theirs) in enumerate(pipes)
        ]
        for process in ranks:
            process.start()
        waiting = {process.sentinel: process for process in ranks}
        while waiting and not any(process.exitcode for process in ranks):
            for ended in wait(waiting):
                waiting.pop(ended).join()
        codes = [process.exitcode for process in ranks]
        for process in waiting.values():
            process.kill()
            process.join()
        if not any(codes):
            return "passed"
        if set(codes) <= {None, 0, *(skip.exit_code for skip in common.TEST_SKIPS.values())}:
            return "skipped"
        number = next(number for number, code in enumerate(codes) if code)
        printed = re.sub(r"(?m)^\[rank.*?\.py:\d+\]", "", Path(folder, f"log-{number}").read_text())
        return f"rank {number} ended with {codes[number]}: {printed[-2000:]}"


if __name__ == "__main__":
    names = load(sys.argv[1])
    names = sys.argv[2:] or names
    with ProcessPoolExecutor(AT_ONCE, FORK) as pool:
        print(json.dumps(dict(zip(names, pool.map(outcome, names), strict=True))))
