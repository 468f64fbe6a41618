"""Whatever becomes of the agent or the controller, the program connects and ends normally."""

import os
import signal
import socket
import threading
import time
from contextlib import contextmanager
from itertools import count

import pytest

from isn_agent.rdma.offers import NO_CONTROLLER, TOO_LATE
from isn_agent.rdma.ports import source_port
from tests.support.loopback import write_topology
from tests.support.processes import daemon, eventually, run_json
from tests.support.verbs import PEER


def reasons(host, number):
    eventually(lambda: len(host.controller.intents) == number)
    found = sorted(host.controller.by_number().items())
    return [intent.queue_pair.why_not_steered for _, intent in found]


@pytest.mark.parametrize("program", ["linked", "opened"])
def test_no_agent(bare_host, program):
    rank = bare_host.start_rank(program, ISN_SHIM_DEBUG="1")
    assert rank.connect() == [0]
    assert "no agent was listening" in rank.finish()


def test_no_controller(bare_host):
    bare_host.controller.stop()
    bare_host.start_agent(wait_for_controller=False)
    rank = bare_host.start_rank(ISN_SHIM_DEBUG="1")
    assert rank.connect() == [0]
    assert NO_CONTROLLER in rank.finish()


def test_a_controller_that_offers_nothing_is_soon_not_waited_for(host):
    host.controller.on_request = lambda request: None
    rank = host.start_rank()
    assert rank.do("peers", 200, 1) == [0] * 200
    found = reasons(host, 200)
    assert found[0] == TOO_LATE
    assert len(host.controller.requests) < 200


def test_an_agent_that_is_killed_while_the_program_waits(host):
    host.controller.on_request = lambda request: host.agent.kill()
    rank = host.start_rank()
    assert rank.connect(3) == [0, 0, 0]
    assert rank.finish() == ""


def test_the_next_agent_learns_of_queue_pairs_at_the_next_call(host):
    rank = host.start_rank()
    assert rank.connect(2) == [1, 2]
    host.agent.kill()
    host.agent.wait()
    assert rank.connect(2, first=2) == [0, 0]  # a write to the dead agent raises no SIGPIPE
    host.start_agent()
    host.controller.intents.clear()
    rank.do("destroy", 3)
    assert reasons(host, 3) == ["", "", "no agent was listening when it connected"]
    ports = [intent.src_port for _, intent in sorted(host.controller.by_number().items())]
    assert ports == [49153, 49154, source_port(0, 19, 5019)]


def test_a_stopped_agent_catches_up(host):
    rank = host.start_rank()
    assert rank.connect() == [1]
    host.agent.send_signal(signal.SIGSTOP)
    assert rank.connect(600, first=1) == [0] * 600  # more than the socket holds
    ending = host.start_rank()
    assert ending.connect() == [0]
    assert ending.finish() == ""
    host.agent.send_signal(signal.SIGCONT)
    assert set(reasons(host, 601)) == {"", "the agent did not answer in time"}
    eventually(lambda: len(os.listdir(f"/proc/{rank.process.pid}/task")) == 1)
    later = count(601, 2)

    def is_steered_again():
        """With little budget, the first of a group asks for the second."""
        first = next(later)
        rank.do("create", 2, 0)
        for index in (first, first + 1):
            time.sleep(0.3)
            labels = rank.do("connect", index, 1, "::ffff:10.0.2.2", 0)
        return labels != [0]

    eventually(is_steered_again)


@contextmanager
def false_agent(path, words):
    def speak():
        connection, _ = listener.accept()
        with connection:
            connection.recv(100)
            connection.sendall(words)

    path.parent.mkdir()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        thread = threading.Thread(target=speak)
        thread.start()
        yield
        thread.join()


@pytest.mark.parametrize(
    "words", [b'{"error": "version"}\n', b"x" * 5000, b"label 9 5 0\nmove 1 5\nlabel 1\n\0\n"]
)
def test_an_agent_that_talks_nonsense(bare_host, words):
    with false_agent(bare_host.socket, words):
        rank = bare_host.start_rank()
        assert rank.connect() == [0]
    assert rank.finish() == ""


def test_a_program_that_reuses_the_shims_descriptor(host):
    rank = host.start_rank()
    assert rank.connect() == [1]
    rank.do("reuse", 20)
    reasons(host, 0)

    def told_again():
        rank.do("modify", 0, 3)
        return host.controller.intents

    eventually(told_again)
    assert rank.do("open", 20) == [1] * 17
    assert rank.finish() == ""  # and nothing stray was in its output


@pytest.mark.slow
def test_a_real_controller_that_stops_and_dies(bare_host):
    host = bare_host
    host.set_device(0, gid="::ffff:127.0.0.2")
    with daemon(write_topology(host.folder, "100Gbps")) as controller:
        host.start_agent(ISN_CONTROLLER=controller.address)
        rank = host.start_rank()
        assert rank.connect(gid="::ffff:127.0.0.3") == [0]  # one switch leaves no choice
        assert rank.connect(first=1, gid=PEER) == [0]
        flows = lambda: run_json("isn", "flows", "--controller", controller.address)["flows"]  # noqa: E731
        [flow] = eventually(flows)
        assert (flow["job"], flow["dst_port"]) == ("train", 4791)
        assert flow["src_port"] == source_port(0, 17, 5017)
        eventually(lambda: "10.0.2.1" in host.said())
        controller.send_signal(signal.SIGSTOP)
        assert rank.connect(first=2, gid="::ffff:127.0.0.4") == [0]
        rank.do("create", 2, 0)
        rank.begin("connect", 3, 2, "::ffff:127.0.0.3", 0)
        controller.kill()
        assert rank.answer() == [0, 0]
    assert rank.connect(first=5, gid="::ffff:127.0.0.3") == [0]
    assert rank.finish() == ""
