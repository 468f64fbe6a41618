"""A live lab for benchmarks, driven through `isn-lab up` and `exec`."""

import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

LAB = [sys.executable, "-m", "isn_lab"]
Process = subprocess.Popen[str]


def next_line(process: Process) -> str:
    assert process.stdout
    return str(process.stdout.readline())


class LiveLab(ExitStack):
    """Everything that it starts ends with it."""

    def __init__(self, *options: object) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        if next_line(self._start("up", "--dir", self.folder, *options)) != "ready\n":
            sys.exit("the lab did not start")
        self.state = json.loads((self.folder / "lab.json").read_text())

    def start(self, node: str, *command: object) -> Process:
        return self._start("exec", "--dir", self.folder, node, "--", *command)

    def output(self, node: str, *command: object) -> str:
        process = self.start(node, *command)
        text = process.communicate()[0]
        if process.returncode:
            sys.exit(f"{command} failed on {node}")
        return text

    def _start(self, *arguments: object) -> Process:
        pipes = subprocess.PIPE
        command = [*LAB, *map(str, arguments)]
        process = self.enter_context(
            subprocess.Popen(command, stdin=pipes, stdout=pipes, text=True)
        )
        self.callback(process.kill)
        return process
