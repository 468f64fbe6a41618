"""A workload's jobs, driven from outside the guest."""

import json
import os
import random
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from isn_agent.protocol import DEFAULT_SOCKET
from isn_controller.errors import UnavailableError
from isn_lab.guest.downloads import EXCHANGE, NCCL
from isn_lab.guest.machine import GID_INDEX, rdma_device
from isn_lab.nccl.catalogue import Plan

#: Where the guest's agent keeps the shim for jobs.
SHIM = str(Path(DEFAULT_SOCKET).with_name("libisn_verbs.so"))
_FAILED = "a rank of the workload failed; its error is above"


class Turn(NamedTuple):
    pattern: str
    #: By job.
    seconds: dict[str, float]
    payload_bytes: dict[str, int]


class Jobs(ExitStack):
    """Its processes end with it. Like NCCL, they tell ISN nothing of their patterns."""

    def __init__(self, plan: Plan, entrance: Sequence[str], settings: Mapping[str, str]) -> None:
        """`entrance` is a prefix that runs a command in the guest, and `settings` are variables."""
        super().__init__()
        self.plan = plan
        self._entrance = entrance
        self._settings = settings
        self._processes: dict[str, subprocess.Popen[str]] = {}

    def connect(self, seed: int, shim: bool) -> float:
        """Start the ranks, and return how long they took to connect."""
        if shim and subprocess.run([*self._entrance, "test", "-e", SHIM]).returncode:
            raise UnavailableError("the agent has no verbs shim; `isn-agent shim` says what to do")
        variables = {
            "NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN"),
            "NCCL_IB_TIMEOUT": os.environ.get("NCCL_IB_TIMEOUT", str(self.plan.ib_timeout())),
            "NCCL_IB_GID_INDEX": str(GID_INDEX),
            "NCCL_SOCKET_IFNAME": "lo",  # where NCCL's ends exchange their queue pairs' numbers
            "LD_PRELOAD": SHIM if shim else "",
            **self._settings,
        }
        for job in self.plan.jobs:
            settings = [f"{key}={value}" for key, value in {**variables, "ISN_JOB": job}.items()]
            program = [sys.executable, "-m", "isn_lab.nccl.job", self._orders(job, seed)]
            process = subprocess.Popen(
                [*self._entrance, "env", *settings, *program],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            self.callback(_stop, process)
            self._processes[job] = process
        return max(self._answers().values())

    def take_turn(self, pattern: str, seconds: float) -> Turn:
        """Have all jobs run a pattern at once, for about this long if nothing collides."""
        messages = self.plan.messages(pattern, seconds)
        for process in self._processes.values():
            with suppress(BrokenPipeError):  # its answer will be missing too
                print(pattern, messages, file=process.stdin, flush=True)
        payload = {job: self.plan.payload_bytes(job, pattern, messages) for job in self.plan.jobs}
        return Turn(pattern, self._answers(), payload)

    def _orders(self, job: str, seed: int) -> str:
        draw = random.Random(f"{seed}/{job}")
        communicators = [
            [(rdma_device(nic), draw.uniform(0, self.plan.stagger_seconds)) for nic in nics]
            for nics in self.plan.jobs[job]
        ]
        return json.dumps(
            {
                "nccl": str(NCCL),
                "exchange": str(EXCHANGE),
                "patterns": self.plan.patterns,
                "communicators": communicators,
            }
        )

    def _answers(self) -> dict[str, float]:
        answers = {}
        for job, process in self._processes.items():
            if not process.stdout or not (line := process.stdout.readline()):
                raise UnavailableError(_FAILED)
            answers[job] = float(line)
        return answers


def _stop(process: subprocess.Popen[str]) -> None:
    """The guest then kills what is left of the job's process group."""
    process.terminate()
    with suppress(BrokenPipeError):
        process.communicate()


def phases_bps(plan: Plan, turns: Sequence[Turn]) -> dict[str, float]:
    """Return each pattern's bus bandwidth: the mean rank's payload, over the slowest job's time."""
    figures = {}
    for pattern in dict.fromkeys(turn.pattern for turn in turns):
        own = [turn for turn in turns if turn.pattern == pattern]
        payload_bytes = sum(sum(turn.payload_bytes.values()) for turn in own)
        seconds = sum(max(turn.seconds.values()) for turn in own)
        figures[pattern] = 8 * payload_bytes / seconds / plan.divisor
    return figures


def jobs_bps(plan: Plan, turns: Sequence[Turn]) -> dict[str, float]:
    figures = {}
    for job, communicators in plan.jobs.items():
        payload_bytes = sum(turn.payload_bytes[job] for turn in turns)
        seconds = sum(turn.seconds[job] for turn in turns)
        figures[job] = 8 * payload_bytes / seconds / sum(map(len, communicators))
    return figures
