"""Who may join a standalone rendezvous when SYNCCL_SECRET is not set."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from synccl import CommunicationError, Communicator
from synccl.net.wire import VERSION
from tests.support.processes import free_port, run
from tests.support.ranks import ranks


@pytest.fixture(autouse=True)
def secret_file(tmp_path, monkeypatch):
    monkeypatch.delenv("SYNCCL_SECRET", raising=False)
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ".local/state/isn/synccl-secret"


def test_ranks_that_start_together_make_one_private_secret(secret_file):
    assert ranks(16, lambda comm: comm.barrier()) == [None] * 16
    assert list(secret_file.parent.iterdir()) == [secret_file]
    assert secret_file.stat().st_mode & 0o777 == 0o600
    assert len(secret_file.read_text()) > 32


def test_a_caller_with_another_home_takes_no_ranks_place(tmp_path):
    meeting = f"127.0.0.1:{free_port()}"
    script = f"import synccl; synccl.Communicator(1, 2, '{meeting}', timeout=60)"
    with ThreadPoolExecutor() as pool:
        first = pool.submit(Communicator, 0, 2, meeting, timeout=60)
        stranger = run("python", "-c", script, env={"HOME": str(tmp_path / "other")})
        assert "do not share a home, set SYNCCL_SECRET" in stranger.stderr
        with Communicator(1, 2, meeting, timeout=20), first.result():
            pass


def test_a_false_rank_0_is_refused_and_does_not_learn_the_secret(secret_file):
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        meeting = f"127.0.0.1:{server.getsockname()[1]}"
        caller = pool.submit(Communicator, 1, 2, meeting, timeout=5)
        with server.accept()[0] as sock, sock.makefile("rw") as line:
            print(json.dumps({"synccl": VERSION, "nonce": "00"}), file=line, flush=True)
            hello = json.loads(line.readline())
            welcome = {"synccl": VERSION, "cards": [hello["card"]] * 2, "proof": hello["proof"]}
            print(json.dumps(welcome), file=line, flush=True)
            with pytest.raises(CommunicationError, match="does not know this job's secret"):
                caller.result()
    assert secret_file.read_text().strip() not in str(hello)


@pytest.mark.parametrize(
    ("text", "mode", "cause"), [("known", 0o644, "open to other users"), ("\n", 0o600, "empty")]
)
def test_a_file_that_keeps_no_secret_is_refused(secret_file, text, mode, cause):
    secret_file.parent.mkdir(parents=True)
    secret_file.write_text(text)
    secret_file.chmod(mode)
    with pytest.raises(CommunicationError, match=f"{secret_file} is {cause}; delete it"):
        Communicator(0, 2, f"127.0.0.1:{free_port()}", timeout=1)


def test_without_a_home_ranks_need_the_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "file"))
    with pytest.raises(CommunicationError, match=r"cannot keep a secret in .*set SYNCCL_SECRET"):
        Communicator(0, 2, f"127.0.0.1:{free_port()}", timeout=1)
    assert ranks(2, lambda comm: comm.barrier(), secret="given") == [None] * 2
    assert ranks(1, lambda comm: comm.barrier()) == [None]
