"""`isn status`, `flows` and `explain` against the real daemon, with agents' evidence made up.

No switch connects. tests/lab/test_explain.py has real jobs, and tests/controller/test_explain.py
the rarer causes.
"""

import json
import math
import os
import pty
import re
import signal
import socket
import subprocess
import time
from contextlib import ExitStack

import grpc
import pytest
from typer.testing import CliRunner

from isn.v1.evidence_pb2 import Evidence, Usage
from isn.v1.flow_pb2 import Activity, Intent
from isn_controller.errors import InputError, UnavailableError, plain
from isn_tools.cli.main import build_app
from tests.support.clients import Operator, session
from tests.support.processes import ROOT, daemon, free_port, run, started

ODD = "<script>alert(1)</script>[bold red]:smile:"
INTENTS = [
    Intent(id="a", job=ODD, src="h1", dst="h2", src_port=1, dst_port=2),
    Intent(id="b", job="other", src="h3", dst="h7", src_port=1, dst_port=2),
    Intent(id="c", job="other", src="h4", dst="h8", can_pin=False),
]


def evidence(seconds):
    good = Usage(id="a", observed_seconds=seconds, sent_bytes=seconds * 1000, bursts=seconds)
    return Evidence(flows=[good, Usage(id="b", observed_seconds=math.nan, busy_seconds=-math.inf)])


@pytest.fixture(scope="module")
def address():
    with ExitStack() as stack:
        address = stack.enter_context(daemon("leaf-spine-8", "--lease", "600")).address
        ask = stack.enter_context(session(stack.enter_context(grpc.insecure_channel(address))))
        ask(intents=INTENTS, activity=[Activity(id="c", idle=True)], evidence=evidence(2))
        time.sleep(1)
        ask(evidence=evidence(4))
        yield address


def isn(address, *arguments):
    """In this process, which saves the half second that a start takes."""
    return (
        CliRunner()
        .invoke(build_app(), [*arguments, "--controller", address], catch_exceptions=False)
        .stdout
    )


def test_flows_carry_their_totals_unless_those_are_missing_or_make_no_sense(address):
    a, b, c = json.loads(isn(address, "flows", "--json"))["flows"]
    assert (a["sent_bps"], a["usage"]["sent_bytes"], a["usage"]["bursts"]) == (8000, 4000, 4)
    assert [b["usage"], b["sent_bps"], c["usage"], c["sent_bps"]] == [None] * 4


def test_a_jobs_name_stays_text(address):
    for command in (["status"], ["flows"], ["explain", ODD]):
        assert ODD in isn(address, *command)
    done = run("isn", "explain", "\x1b[2J\x9b", "--controller", address)
    assert done.returncode == 2 and "control character" in done.stderr
    assert done.stderr.rstrip().isprintable()
    assert plain("é\x1b]0;x\x07\u202e\n") == r"é\x1b]0;x\x07\u202e\n"


def test_status_counts_and_says_what_needs_attention(address):
    status = json.loads(isn(address, "status", "--json"))
    assert (status["role"], status["agents"], status["links_unknown"]) == ("leader", 1, 16)
    assert status["jobs"][0] == {"name": "other", "hosts": 4, "flows": 2, "busy": 1} | {
        "paced": 0,
        "confirmed": 0,
        "planned": 1,
        "fallen_back": 1,
    }
    text = isn(address, "status")
    assert "switch leaf1 is not connected" in text and "and 2 more of this kind" in text
    assert (
        "job other has 1 flow with no planned path (fallen_back): its intent does not allow pinning"
        in text
    )


@pytest.mark.parametrize(
    ("filters", "ids"),
    [
        ("--job other", "bc"),
        ("--job other --busy", "b"),
        ("--host h2 --host 10.0.2.4", "ac"),
        ("--through leaf2", "b"),
        ("--through leaf1:1", "a"),
        ("--state fallen_back", "c"),
        ("--mechanism ecmp --job other", "c"),
        ("--job nothing", ""),
    ],
)
def test_filters(address, filters, ids):
    flows = json.loads(isn(address, "flows", "--json", *filters.split()))["flows"]
    assert "".join(flow["id"] for flow in flows) == ids


def test_the_words_that_flows_prints_are_those_of_its_filters_and_its_json(address):
    _, *lines = isn(address, "flows").splitlines()
    for line, flow in zip(lines, json.loads(isn(address, "flows", "--json"))["flows"], strict=True):
        state, mechanism = re.split(" {2,}", line)[3:5]
        assert (state, mechanism) == (flow["state"], flow["mechanism"])
        assert flow["src"] in isn(address, "flows", "--state", state, "--mechanism", mechanism)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("flows --host h11", "did you mean h1"),
        ("flows --through leaf", "did you mean leaf"),
        ("explain othr", "did you mean other"),
        ("profile othr", "did you mean other"),
        ("profile other --seconds 1h", "must be from 4"),
        ("profile other --step 25h", "--step must be from a microsecond to a day"),
        ("status --watch --interval 0", "must be from 0.1"),
    ],
)
def test_bad_input(address, command, cause):
    with pytest.raises(InputError, match=cause):
        isn(address, *command.split())


def test_with_no_evidence_the_verdict_is_unknown(address):
    answer = Operator(address).explain("other")
    assert (answer["verdict"], answer["causes"]) == ("unknown", [])
    assert answer["unseen"][0].startswith("What 2 flows sent")
    assert "its intent does not allow pinning" in answer["notes"][0]["text"]


def test_watching_gives_documents_to_a_pipe_and_screens_to_a_terminal(address):
    watch = ["--watch", "--interval", "0.1", "--controller", address]
    screen, terminal = pty.openpty()
    with (
        started("isn", "flows", "--json", *watch, stdout=subprocess.PIPE) as piped,
        started(
            "isn", "status", *watch, stdout=terminal, env=os.environ | {"TERM": "xterm"}
        ) as shown,
        open(screen, "rb", 0) as frames,
    ):
        os.close(terminal)
        assert [len(json.loads(piped.stdout.readline())["flows"]) for _ in range(2)] == [3, 3]
        seen = b""
        while seen.count(b"\x1b[2J") < 2:
            seen += frames.read(4096)
        assert ODD.encode() in seen
        piped.send_signal(signal.SIGINT)
        assert piped.wait(60) == 0 and shown.poll() is None


@pytest.mark.parametrize(
    "command",
    [
        *("status", "status --watch", "flows", "flows --watch", "explain j", "links", "reload"),
        *("drain spine1", "undrain spine1", "disable", "enable", "withdraw j"),
        *("topology discover", "topology check --cabling", "accept"),
        "place --topology leaf-spine-8 --gpus 1",
        f"submit --flows {ROOT}/examples/flows.csv",
    ],
    ids=lambda command: command.split(" /")[0],
)
def test_with_no_controller_a_command_says_where_it_looked_and_what_to_do(command):
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(
        UnavailableError, match=f"{address} .*start `isn controller`.*ISN_CONTROLLER"
    ):
        isn(address, *command.split())


@pytest.mark.slow
def test_a_controller_that_accepts_and_never_speaks_is_given_up_on_while_connecting():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = f"127.0.0.1:{mute.getsockname()[1]}"
        with pytest.raises(UnavailableError, match=rf"{address} \(unavailable\)"):
            isn(address, "status")
