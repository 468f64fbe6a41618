"""Commands that start a job's ranks where `isn-agent run` cannot see them, and what to do."""

import asyncio
import os
from collections.abc import Sequence

from isn_agent.linux import processes
from isn_agent.run.supervisor import say

_CONTAINERS = ("docker", "podman", "nerdctl", "docker-compose")
_STARTS_CONTAINER = {"run", "exec", "start", "up"}
_EACH_RANK = ("srun", "mpirun", "mpiexec", "mpiexec.hydra", "orterun", "prterun", "jsrun", "aprun")
_BATCH = ("sbatch", "qsub", "bsub")
_REMOTE = ("ssh", "pdsh", "clush", "systemd-run")
#: These run the command that follows their own arguments.
_WRAPPERS = ("env", "exec", "nice", "nohup", "numactl", "salloc", "sudo", "time", "timeout")
#: A script may prepare for a while before it calls its launcher.
_PAUSES_SECONDS = (1, 9, 50, 240)


def advice(command: Sequence[str]) -> str | None:
    names = [os.path.basename(word) for word in command]
    if not names or "isn-agent" in " ".join(names):
        return None
    candidates = names if names[0] in _WRAPPERS else names[:1]
    for name in candidates:
        if name in _CONTAINERS and _STARTS_CONTAINER.intersection(names):
            return (
                f"{name} starts the job outside this agent's sight, so it runs unplanned; put "
                f"the agent inside: {name} run --network host IMAGE isn-agent run -- COMMAND"
            )
        if name in _EACH_RANK + _REMOTE:
            return (
                f"the ranks that {name} starts outside this process tree run unplanned; put "
                f"the agent after it: {name} ... isn-agent run -- COMMAND"
            )
        if name in _BATCH:
            return (
                f"{name} only queues the job, so it runs unplanned; put `isn-agent run --` in "
                "the job's script, in front of each rank's command"
            )
        if name == "kubectl":
            return (
                "kubectl starts the job outside this agent's sight; put `isn-agent run --` in "
                "the pod's command, or run the agent's DaemonSet"
            )
    return None


async def watch_descendants() -> None:
    """Give the advice once, if the job is a script that calls such a command."""
    for pause in _PAUSES_SECONDS:
        await asyncio.sleep(pause)
        for pid in processes.living(os.getpid()):
            command = processes.read(pid, "cmdline").split("\0")
            # Scripts use ssh and kubectl for much else.
            if os.path.basename(command[0]) in _CONTAINERS + _EACH_RANK:
                if text := advice(command):
                    say(text)
                return
