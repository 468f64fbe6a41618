"""`isn-agent run` must be invisible to the job and to whoever started it. No controller runs."""

import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from isn_agent import processes
from tests.support.processes import BIN, eventually, free_port, run, started


@pytest.fixture(autouse=True)
def alone(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("ISN_CONTROLLER", f"127.0.0.1:{free_port()}")
    monkeypatch.setenv("TMPDIR", str(folder := tmp_path_factory.mktemp("t")))
    yield
    eventually(lambda: not os.listdir(folder))


def test_input_output_descriptors_and_status_are_the_jobs(tmp_path):
    (tmp_path / "socket.py").write_text("raise SystemExit('not the standard library')")
    with (tmp_path / "extra").open("w") as extra:
        script = f'read w; echo "$w $1 $ISN_JOB"; echo more > /dev/fd/{extra.fileno()}; exit 7'
        command = ["run", "--job", "j", "--", "sh", "-c", script, "sh", "--help"]
        done = run("isn-agent", *command, input="hi\n", pass_fds=[extra.fileno()], cwd=tmp_path)
    assert (done.returncode, done.stdout) == (7, "hi --help j\n")
    assert (tmp_path / "extra").read_text() == "more\n"


def test_the_job_starts_with_the_signals_that_it_would_have_had():
    command = ["grep", "^Sig[BI]", "/proc/self/status"]
    assert run("isn-agent", "run", *command).stdout == subprocess.check_output(command, text=True)


def test_signals_are_passed_on_and_a_death_by_signal_is_too():
    script = "trap 'echo usr1' USR1; echo set; while :; do sleep 0.05; done"
    with started("isn-agent", "run", "--", "sh", "-c", script, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == "set\n"
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.readline() == "usr1\n"
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM


def test_a_job_that_is_stopped_and_continued_gets_no_other_signal():
    script = "echo set; read line; exit 5"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    with started("isn-agent", "run", "--", "sh", "-c", script, **pipes) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGSTOP)
        time.sleep(0.6)
        os.killpg(process.pid, signal.SIGCONT)
        process.communicate("go\n", timeout=60)
        assert process.returncode == 5


def test_the_job_runs_once_even_if_the_agent_cannot_start(tmp_path):
    (too_long := tmp_path / ("x" * 120)).mkdir()
    command = ["run", "--", "sh", "-c", "echo ran $ISN_AGENT; grep SigBlk /proc/self/status"]
    done = run("isn-agent", *command, env=os.environ | {"TMPDIR": str(too_long)})
    assert done.stdout.split() == ["ran", "SigBlk:", "0" * 16] and "unplanned" in done.stderr
    assert not os.listdir(too_long)


@pytest.mark.parametrize("own_group", [False, True])
def test_the_job_has_the_terminal_and_hears_ctrl_c_once(own_group):
    script = f"""
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
foreground = os.tcgetpgrp(0) == os.getpgrp()
{own_group} and os.setpgrp()
print("foreground", foreground, flush=True)
signal.sigwait([signal.SIGINT])
print("again", bool(signal.sigtimedwait([signal.SIGINT], 0.7)))"""
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", BIN / "isn-agent", "run", "--", sys.executable, "-c", script]
    with started("/usr/bin/env", *command, stdin=theirs, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == "foreground True\n"
        os.write(ours, b"\x03")
        assert process.stdout.readline() == "again False\n" and process.wait(60) == 0
    os.close(ours)
    os.close(theirs)


def test_other_agents_pass_the_job_over_whatever_the_supervisor_is_doing():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with started("isn-agent", "run", "--", "sh", "-c", "echo $$; read line", **pipes) as process:
        job = int(process.stdout.readline())
        process.kill()
        process.wait()
        assert processes.status(job) and job not in processes.living()


def test_a_stalled_agent_does_not_hold_up_the_end():
    script = "kill -STOP $PPID; echo $PPID; exit 3"
    done = run("isn-agent", "run", "--", "sh", "-c", script, timeout=20)
    assert done.returncode == 3 and not Path("/proc", done.stdout.strip()).exists()


def test_mistakes_get_plain_errors():
    missing = run("isn-agent", "run", "--", "nonesuch")
    assert missing.returncode == 127 and "cannot run nonesuch: No such file" in missing.stderr
    assert run("isn-agent", "run", "--", "/etc/passwd").returncode == 126
    for cause, arguments in {
        "1e-06": ["run", "--weight", "nan", "--", "true"],
        "printable": ["run", "--job", "a\nb", "--", "true"],
        "no user 'nonesuch'": ["serve", "--user", "nonesuch"],
    }.items():
        done = run("isn-agent", *arguments)
        assert done.returncode == 2 and cause in done.stderr
