"""`isn-agent run` must be invisible to the job and to whoever started it. No controller runs."""

import os
import pty
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from isn_agent.linux import processes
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
    script = "trap 'exit 5' USR1; echo $$; while :; do sleep 0.05 & wait; done"
    pipes = {"stdout": subprocess.PIPE, "start_new_session": True}
    with started("isn-agent", "run", "--", "sh", "-c", script, **pipes) as process:
        pids = int(process.stdout.readline()), process.pid
        os.killpg(process.pid, signal.SIGSTOP)
        eventually(lambda: all("(stopped)" in processes.read(pid, "status") for pid in pids))
        time.sleep(0.6)  # so that the supervisor's timed waits run out while it is stopped
        os.killpg(process.pid, signal.SIGCONT)
        process.send_signal(signal.SIGUSR1)  # only a supervisor that runs again passes this on
        assert process.wait(60) == 5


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


def test_other_agents_pass_the_job_over():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with started("isn-agent", "run", "--", "sh", "-c", "echo $$; read line", **pipes) as process:
        job = int(process.stdout.readline())
        assert processes.status(job) and job not in processes.living()


def has_ended(pid):
    state = processes.status(pid)
    return not state or state.ended


@pytest.mark.parametrize("agent_gets", [0, signal.SIGSTOP, signal.SIGKILL])
def test_kill_9_ends_the_job_whatever_has_become_of_the_agent(agent_gets):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    script = "echo $$ $PPID; read line"
    with started("isn-agent", "run", "--", "sh", "-c", script, **pipes) as process:
        job, agent = map(int, process.stdout.readline().split())
        os.kill(agent, agent_gets)
        if agent_gets == signal.SIGKILL:
            eventually(lambda: processes.status(job).parent == process.pid)
        process.kill()
        try:
            eventually(lambda: has_ended(job), 20)
        finally:
            if agent_gets == signal.SIGSTOP:
                os.kill(agent, signal.SIGCONT)
    if agent_gets == signal.SIGKILL:  # nobody was left to remove it
        shutil.rmtree(*Path(os.environ["TMPDIR"]).iterdir())


COUNTER = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN, signal.SIGRTMIN + 1])
print(flush=True)
signal.sigwait([signal.SIGRTMIN + 1])
count = 0
while signal.sigtimedwait([signal.SIGRTMIN], 0):
    count += 1
print(count)"""


@pytest.mark.parametrize("target", ["process", "group", "every process"])
def test_a_signal_reaches_the_job_once_however_it_is_sent(target):
    """Real-time signals queue, so a second one cannot hide behind the first."""
    options = {"stdout": subprocess.PIPE, "start_new_session": True}
    with started("isn-agent", "run", "--", sys.executable, "-c", COUNTER, **options) as process:
        process.stdout.readline()
        pids = {"process": [process.pid], "group": [-process.pid]}.get(target)
        if not pids:  # as systemd and Slurm do
            (agent,) = children(process.pid)
            pids = [*children(agent), agent, process.pid]
        for pid in pids * 2:
            os.kill(pid, signal.SIGRTMIN)
        process.send_signal(signal.SIGRTMIN + 1)
        assert process.stdout.readline() == "2\n" and process.wait(60) == 0


def children(pid):
    states = {each: processes.status(each) for each in processes.all_pids()}
    return [each for each, state in states.items() if state and state.parent == pid]


#: Each is run by bash, with `env` and then with `isn-agent run --` as $RUN.
LIKE_ENV = {
    "no shebang": "echo 'echo ran $1; exit 4' >script; chmod +x script; PATH=.:$PATH $RUN script a",
    "closed stdin": "$RUN sh -c 'ls /proc/$$/fd; cat' <&-",
    "closed stdout": "$RUN sh -c 'test -e /proc/$$/fd/1; echo $? >out' >&-; cat out",
    "closed stderr": "$RUN sh -c 'ls /proc/$$/fd' 2>&-; $RUN nonesuch 2>&-; true",
    "all closed": "$RUN sh -c 'ls /proc/self/fd >out; exit 3' <&- >&- 2>&-; echo $?; cat out",
    "bad enforce": "ISN_ENFORCE=of $RUN echo ran",
    "bad overhead": "ISN_FRAME_OVERHEAD=38B $RUN echo ran; ISN_FRAME_OVERHEAD=-1 $RUN echo ran",
    "bad others": "ISN_CONTROLLER=:: ISN_PATHS=x ISN_LLDP=x ISN_JOB=$'\\xff' $RUN echo ran",
    "bad tls": "ISN_TLS=/nonesuch $RUN echo ran 2>&-",
    "signals": "env --ignore-signal=CHLD,INT,HUP --block-signal=USR1 $RUN grep ^Sig[BI] $STATUS",
    "environment": "env -i PATH=$PATH TMPDIR=$TMPDIR $'B=\\xff' ISN_CONTROLLER=$ISN_CONTROLLER"
    " $RUN env | grep -av ^ISN_AGENT= | od -c",
    "limits": "ulimit -Sn 100; umask 027; $RUN sh -c 'cat /proc/self/limits; umask'",
    "no descriptors": "ulimit -n 9; $RUN echo ran",
    "empty name": "$RUN ''",
    "not a program": "$RUN /; echo $?; $RUN /etc/passwd/x",
}


@pytest.mark.parametrize("script", LIKE_ENV.values(), ids=LIKE_ENV)
def test_the_job_runs_as_under_env(script, tmp_path):
    def outcome(prefix):
        environment = os.environ | {"RUN": prefix, "STATUS": "/proc/self/status"}
        done = run("/bin/bash", "-c", script, env=environment, cwd=tmp_path, timeout=60)
        return done.returncode, done.stdout

    assert outcome(f"{BIN}/isn-agent run --") == outcome("/usr/bin/env")


@pytest.mark.parametrize("closing", ["<&-", ">&-", "<&- >&- 2>&-"])
def test_the_agent_serves_a_job_whose_standard_descriptors_are_closed(closing):
    job = "from isn_agent import settings; from isn_agent.client import link;"
    job += "agent = link.AgentLink(settings.agent_path());"
    job += "agent.send(); agent.sock.settimeout(20); assert b'version' in agent.sock.recv(99)"
    command = [BIN / "isn-agent", "run", "--", sys.executable, "-c", job]
    done = run("/bin/sh", "-c", f'exec "$@" {closing}', "sh", *command)
    assert done.returncode == 0 and "Traceback" not in done.stderr


def test_a_pipe_that_the_job_closes_is_closed():
    ours, theirs = os.pipe()
    command = ["bash", "-c", f"exec {theirs}>&-; read line"]
    options = {"stdin": subprocess.PIPE, "pass_fds": [theirs]}
    with started("isn-agent", "run", "--", *command, **options), open(ours) as pipe:
        os.close(theirs)
        assert select.select([pipe], [], [], 20)[0] and pipe.read() == ""


@pytest.mark.parametrize(
    ("command", "cure"),
    [
        ("docker run --gpus all image train", "docker run --network host IMAGE isn-agent run --"),
        ("env A=1 srun -N2 train", "srun ... isn-agent run --"),
        ("mpirun -np 8 train", "mpirun ... isn-agent run --"),
        ("sbatch job.sh", "in the job's script"),
        ("srun isn-agent run -- train", None),
        ("docker ps", None),
        ("echo srun", None),
    ],
)
def test_a_launcher_whose_ranks_are_out_of_sight_runs_and_gets_advice(command, cure, tmp_path):
    for name in ("docker", "srun", "mpirun", "sbatch"):
        (tmp_path / name).symlink_to("/bin/true")
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = run("isn-agent", "run", "--", *command.split(), env=environment)
    assert done.returncode == 0
    assert cure in done.stderr if cure else "isn-agent run" not in done.stderr


def test_a_launcher_inside_a_script_gets_advice_too(tmp_path):
    (srun := tmp_path / "srun").symlink_to("/bin/cat")
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with started("isn-agent", "run", "--", "sh", "-c", f"{srun}; true", **pipes) as process:
        os.set_blocking(process.stderr.fileno(), False)
        eventually(lambda: "srun ... isn-agent run --" in process.stderr.readline(), 20)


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
