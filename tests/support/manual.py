"""The manual's own commands, for tests to run."""

import os
import re

from tests.support.processes import BIN, ROOT, run

#: Each command that does not end by itself is started, and waited for until it has said this.
_SERVERS = {"isn controller": "gRPC on", "isn-agent serve": "controller at"}
ENVIRONMENT = {"PATH": f"{BIN}:{os.environ['PATH']}:/usr/sbin"}


def blocks(page, language="sh"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def commands(page, containing=""):
    """Return the lines, without remarks, of the blocks that contain some text."""
    lines = (line for block in blocks(page) if containing in block for line in block.splitlines())
    return [re.sub(r"\s+# .*", "", line) for line in lines]


def in_lab(lab, lines):
    """Run lines that name the manual's live lab on this one instead, and return their output."""
    lines = [line.replace("/tmp/lab", str(lab.folder)) for line in lines]
    done = run("/usr/bin/env", *script(lines), env=os.environ | ENVIRONMENT)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def script(lines):
    """Return a script that stops at the first failure. A server ends when the next one starts."""
    steps = ["set -ex", 'sudo() { exec "$@"; }']
    for line in lines:
        if name := next((name for name in _SERVERS if name in line), None):
            pid, log = name.split()[1], f"{name.split()[1]}.log"
            steps.append(f'[ -z "${pid}" ] || {{ kill ${pid}; wait ${pid}; }}')
            steps.append(f": >{log}; {line} 2>{log} & {pid}=$!")
            alive = f"kill -0 ${pid} || ! cat {log}"
            steps.append(
                f"until grep -q '{_SERVERS[name]}' {log}; do {alive} || exit 1; sleep 0.2; done"
            )
        else:
            steps.append(line)
    return ["bash", "-c", "\n".join(steps)]
