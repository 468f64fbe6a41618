"""What a job's environment says to ISN."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from isn_agent.protocol import DEFAULT_SOCKET

_JOB_VARIABLES = ("ISN_JOB", "SLURM_JOB_ID", "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "PBS_JOBID")


class Enforce(NamedTuple):
    paths: bool
    rates: bool


_ENFORCE = {
    "both": Enforce(True, True),
    "paths": Enforce(True, False),
    "rates": Enforce(False, True),
    "none": Enforce(False, False),
}


def choice(variable: str, choices: list[str], environment: Mapping[str, str] = os.environ) -> str:
    if (value := environment.get(variable, "").strip().lower() or choices[0]) not in choices:
        raise ValueError(f"{variable} is {value!r}; use one of {', '.join(choices)}")
    return value


def agent_path() -> str:
    return os.environ.get("ISN_AGENT") or DEFAULT_SOCKET


def enforcement(environment: Mapping[str, str] = os.environ) -> Enforce:
    return _ENFORCE[choice("ISN_ENFORCE", list(_ENFORCE), environment)]


def may_steer(environment: Mapping[str, str] = os.environ) -> bool:
    return choice("ISN_PATHS", ["steer", "pin"], environment) == "steer"


def launcher_job(environment: Mapping[str, str] = os.environ) -> str | None:
    """Return the job id that the user or the launcher set, if any."""
    values = (environment.get(name, "") for name in _JOB_VARIABLES)
    return next((job for job in values if job not in ("", "none")), None)


def job_name(environment: Mapping[str, str], program: str) -> str:
    """Return a name that all of a job's ranks are likely to agree on."""
    meeting = ":".join(filter(None, map(environment.get, ("MASTER_ADDR", "MASTER_PORT"))))
    name = launcher_job(environment) or meeting or program
    return "".join(filter(str.isprintable, name))[:200]
