"""A real daemon that is loading, or slow, is never taken for an absent one."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE

import pytest

from isn_controller.errors import UnavailableError
from isn_tools import client
from tests.support.clients import Operator
from tests.support.http import get
from tests.support.processes import daemon, eventually, free_port, run, run_json, started

#: The daemon, but it reads its state only once its standard input has ended.
SLOW_TO_LOAD = """
import sys
from isn_controller.state.sqlite import SqliteStore
from isn_tools.cli.main import main
load = SqliteStore.load
def load_later(store):
    print("loading", flush=True)
    sys.stdin.read()
    return load(store)
SqliteStore.load = load_later
main()
"""
#: The daemon, but its event loop stops from SIGUSR1 until SIGUSR2.
PAUSING = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
def pause(*_):
    print("paused", file=sys.stderr, flush=True)
    signal.sigwait([signal.SIGUSR2])
signal.signal(signal.SIGUSR1, pause)
from isn_tools.cli.main import main
main()
"""


@pytest.mark.slow
def test_a_daemon_says_that_it_is_loading_until_it_leads():
    address = f"127.0.0.1:{free_port()}"
    url = f"http://127.0.0.1:{(http := free_port())}/"
    edges = ["--listen", address, "--openflow", "127.0.0.1:0", "--http", f"127.0.0.1:{http}"]
    command = [sys.executable, "-c", SLOW_TO_LOAD, "controller", "--topology", "leaf-spine-8"]
    there = ["--controller", address]
    with started(*command, *edges, stdin=PIPE, stdout=PIPE) as process:
        assert process.stdout.readline() == "loading\n"
        commands = (["status"], ["flows"], ["links"], ["drain", "spine1"])
        with ThreadPoolExecutor() as pool:
            status, *others = pool.map(lambda words: run("isn", *words, *there), commands)
        said = f"controller at {address} is loading its state"
        assert said in status.stdout
        for done in others:
            assert done.returncode == 1 and said in done.stderr
            assert "start `isn controller`" not in done.stderr
        assert run_json("isn", "status", *there)["role"] == "loading"
        assert get(url + "readyz") == (503, "loading\n")
        page = get(url)[1]
        assert "This controller is loading its state" in page and "standby" not in page

        process.stdin.close()
        operator = Operator(address)
        assert operator.links()["drained"] == []
        assert operator.status()["role"] == "leader"
        eventually(lambda: "is loading" not in get(url)[1])


@pytest.mark.slow
def test_a_slow_answer_is_not_reported_as_no_controller(monkeypatch):
    nobody = f"127.0.0.1:{free_port()}"
    with pytest.raises(UnavailableError, match="no answer from a controller"):
        Operator(nobody).links()

    with daemon("leaf-spine-8", within=[sys.executable, "-c"], isn=PAUSING) as process:
        process.send_signal(signal.SIGUSR1)
        eventually(lambda: "paused" in process.said())
        with monkeypatch.context() as patch, ThreadPoolExecutor(3) as pool:
            patch.setattr(client, "TIMEOUT_SECONDS", 6.0)  # longer than it waits to connect
            calls = [
                pool.submit(Operator(process.address).links),
                pool.submit(Operator(process.address).status),
                pool.submit(Operator(f"{nobody},{process.address}").links),
            ]
        for call in calls:
            with pytest.raises(UnavailableError) as failure:
                call.result()
            assert f"at {process.address} has not answered in 6 s" in str(failure.value)
            assert "start `isn controller`" not in str(failure.value)
        process.send_signal(signal.SIGUSR2)
        assert Operator(process.address).status()["role"] == "leader"
