"""`isn doctor`."""

import json
import subprocess
import sys
import time

import typer

from isn_common import checks
from isn_common.checks import Check
from isn_common.options import ControllerOption, TlsOption
from isn_controller.defaults import DEFAULT_CONTROLLER
from isn_controller.errors import InputError, UnavailableError
from isn_tools.cli.console import JsonOption, connect, print_json


def doctor(
    controller: ControllerOption = DEFAULT_CONTROLLER,
    tls: TlsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check what ISN needs of this host and of the fabric, and say what to do next."""
    host = _host_checks(tls)
    fabric = _fabric_checks(controller, tls)
    failed = [check.name for check in host + fabric if check.result == checks.FAILS]
    if as_json:
        parts = {"host": host, "fabric": fabric}
        found = {name: [check._asdict() for check in part] for name, part in parts.items()}
        print_json({"passed": not failed, **found})
    else:
        print(*checks.lines("This host", host), "", *checks.lines("The fabric", fabric), sep="\n")
    raise typer.Exit(bool(failed))


def _host_checks(tls: str | None) -> list[Check]:
    command = [sys.executable, "-m", "isn_agent", "doctor", "--json"]
    done = subprocess.run(
        command + ([f"--tls={tls}"] if tls else []), capture_output=True, text=True
    )
    if not done.stdout:
        raise UnavailableError(f"`isn-agent doctor` failed:\n{done.stderr}")
    return [Check(**each) for each in json.loads(done.stdout)["host"]]


def _fabric_checks(controller: str, tls: str | None) -> list[Check]:
    try:
        reply = connect(controller, tls).call("ListChecks")
    except (InputError, UnavailableError) as error:
        return [Check("controller", checks.FAILS, str(error), "Fix that, and ask again.")]
    ahead = time.time() - reply.unix_seconds
    if abs(ahead) < checks.MOST_CLOCK_SECONDS:
        own = Check("controller", checks.WORKS, "it answers, and its clock agrees with this host's")
    else:
        text = f"it answers, but this host's clock differs from its own by {ahead:+,.0f} s"
        own = Check("controller", checks.LIMITED, text, checks.SET_CLOCKS)
    return [own, *(Check(c.name, c.result, c.text, c.next_step) for c in reply.checks)]
