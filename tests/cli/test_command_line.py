"""What all four commands have: a version, help with examples, and shell completion."""

import os
import pty
import re
import select
import shlex
import subprocess

import pytest
import typer
from typer.testing import CliRunner

from isn_common.version import VERSION
from tests.support.processes import BIN, run
from tests.support.programs import PROGRAMS


def commands(command, words):
    yield command, words
    for name, below in getattr(command, "commands", {}).items():
        yield from commands(below, [*words, name])


@pytest.mark.parametrize("program", PROGRAMS)
def test_version_and_short_help(program):
    done = run(program, "--version")
    assert (done.returncode, done.stdout) == (0, f"{program} {VERSION}\n")
    last = list(typer.main.get_command(PROGRAMS[program]).commands)[-1]
    for words in (["-h"], [last, "-h"]):
        shown = CliRunner().invoke(PROGRAMS[program], words)
        assert shown.exit_code == 0 and f"$ {program} " in shown.stdout


@pytest.mark.parametrize("program", PROGRAMS)
def test_every_subcommand_has_a_task_and_an_example_that_parses(program):
    top = typer.main.get_command(PROGRAMS[program])
    for command, words in commands(top, [program]):
        assert command is top or command.rich_help_panel
        examples = re.findall(r"^\$ (.*)", command.epilog, re.M)
        assert examples
        for example in examples:
            assert len(example) <= 76, "help would wrap it on a narrow terminal"
            given = shlex.split(re.search(rf"{program} [^>)]*", example)[0])
            assert given[: len(words)] == words
            found, rest = top, given[1:]
            while hasattr(found, "commands"):
                found = found.commands[rest.pop(0)]
            found.make_context(program, rest)


@pytest.mark.slow
def test_the_tab_key_completes_in_bash(tmp_path):
    """Each line is typed into a real bash. Ctrl-A then makes an `echo` of it."""
    (tmp_path / "fabric.yaml").touch()
    typed = {
        "isn undr\t": "isn undrain",
        "isn topology ge\t--fat\t": "isn topology generate --fat-tree",
        "isn controller --config fab\t--listen a:1 --log-format j\t": (
            "isn controller --config fabric.yaml --listen a:1 --log-format json"
        ),
        "isn-agent --version se\t": "isn-agent --version serve",
        "isn-lab up --nics r\t": "isn-lab up --nics roce",
        "synccl conf\t": "synccl conformance",
    }
    keys = "".join(f'eval "$({program} --show-completion)"\n' for program in PROGRAMS)
    keys += "".join(f"{line}\x01echo >>lines \n" for line in typed) + "exit\n"
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        ["setsid", "--ctty", "bash", "--norc", "-i"],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "HOME": str(tmp_path)},
    ) as bash:
        try:
            assert select.select([ours], [], [], 60)[0], "bash gave no prompt"
            os.write(ours, keys.encode())
            bash.wait(200)
        finally:
            bash.kill()
    screen = os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)
    assert (tmp_path / "lines").read_text().splitlines() == list(typed.values()), screen
