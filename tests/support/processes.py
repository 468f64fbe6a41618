"""ISN's commands as real processes."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]
#: A prefix that drops root. The user keeps one right, to read files, since Python may be in /root.
ORDINARY_USER = ["/usr/bin/env"]
if os.geteuid() == 0:
    ORDINARY_USER = ["/usr/bin/setpriv", "--reuid=54321", "--regid=54321", "--clear-groups"]
    ORDINARY_USER += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
_claims = []


def run(program, *arguments, timeout=240, **options):
    command = [BIN / program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def run_json(program, *arguments):
    done = run(program, *arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@contextmanager
def started(program, *arguments, **options):
    with subprocess.Popen([BIN / program, *map(str, arguments)], text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def eventually(condition, seconds=60):
    """Return the condition's first true value. The limit is generous: it tests no speed."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def free_port():
    """Return a port that stays free: the kernel never hands it out, and nor does another test."""
    ephemeral = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    for port in range(10_000 + len(_claims), ephemeral):
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0isn-tests-port-{port}")
            with socket.socket() as sock:
                sock.bind(("", port))
        except OSError:
            claim.close()
        else:
            _claims.append(claim)
            return port
    raise RuntimeError(f"no port from 10,000 to {ephemeral:,} is free")


@contextmanager
def daemon(topology, *arguments, port=0, openflow=0, within=(), isn=BIN / "isn"):
    """Run a controller on loopback. It gains `address`, `openflow`, `said()` and perhaps `url`."""
    listen = ["--listen", f"127.0.0.1:{port}", "--openflow", f"127.0.0.1:{openflow}"]
    command = [*within, isn, "controller", "--topology", topology, *listen, *arguments]
    with tempfile.NamedTemporaryFile() as log, started(*command, stderr=log) as process:
        process.said = Path(log.name).read_text

        def ready():
            assert process.poll() is None, process.said()
            return re.search(r"gRPC on (\S+), OpenFlow on ([\d.:]+)[\n\"]", process.said())

        process.address, process.openflow = eventually(ready, 120).groups()
        if found := re.search(r"metrics are at (\S+/)", process.said()):
            process.url = found[1]
        yield process
        assert "Traceback" not in process.said(), process.said()


@contextmanager
def agent(controller, path, *arguments, program="isn-agent"):
    command = ["serve", "--controller", controller, "--socket", path, *arguments]
    with started(program, *command) as process:

        def listening():
            with socket.socket(socket.AF_UNIX) as probe:
                return probe.connect_ex(os.fspath(path)) == 0

        eventually(listening)
        yield process
