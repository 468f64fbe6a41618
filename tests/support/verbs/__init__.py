"""A host with no RDMA that runs verbs programs: a test libibverbs, its sysfs, and a real agent."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from isn_agent.rdma.preload import LIBRARY
from tests.support.processes import ROOT, eventually, started
from tests.support.verbs.controller import Controller

HERE = Path(__file__).parent
#: `isn-agent`, with a model in place of the kernel's RDMA netlink.
AGENT = [sys.executable, "-m", "tests.support.verbs.kernel"]
PEER = "::ffff:10.0.2.1"
RESET, INIT, RTR, RTS, ERROR = 0, 1, 2, 3, 6


def cc(*arguments, source=None):
    command = ["cc", "-Wall", "-Werror", *map(str, arguments)]
    if source:
        command[1:1] = ["-x", "c", "-", "-x", "none"]
    subprocess.run(command, input=source, text=True, check=True)


def build(folder):
    """Make the library, and the programs `linked` and `opened`."""
    (folder / "map").write_text("IBVERBS_1.1 { global: *; };")
    library = folder / "libibverbs.so.1"
    options = ["-shared", "-fPIC", f"-Wl,-soname,{library.name},--version-script={folder}/map"]
    cc(HERE / "libibverbs.c", *options, "-o", library)
    (folder / "libmlx5.so.1").symlink_to(library)
    cc(HERE / "rank.c", library, f"-Wl,-rpath,{folder}", "-pthread", "-o", folder / "linked")
    cc(
        HERE / "rank.c",
        "-DOPENED",
        f"-Wl,-rpath,{folder}",
        "-pthread",
        "-ldl",
        "-o",
        folder / "opened",
    )
    return folder


class Rank:
    def __init__(self, process):
        self.process = process

    def begin(self, *words):
        print(*words, file=self.process.stdin, flush=True)

    def answer(self):
        line = self.process.stdout.readline()
        assert line, f"the program ended with {self.process.wait()}"
        return [int(word) for word in line.split()]

    def do(self, *words):
        self.begin(*words)
        return self.answer()

    def connect(self, count=1, first=0, gid=PEER, label=0, device=0):
        """Make and connect some queue pairs, and return the labels that the device got."""
        self.do("create", count, device)
        return self.do("connect", first, count, gid, label)

    def finish(self):
        """Let it exit, and return its standard error."""
        output, errors = self.process.communicate(timeout=60)
        assert (self.process.returncode, output) == (0, ""), errors
        return errors


class Host(ExitStack):
    def __init__(self, folder, programs):
        super().__init__()
        self.folder = folder
        self.programs = programs
        self.socket = folder / "run/agent.sock"
        self.controller = Controller()
        self.callback(self.controller.stop)
        self.environment = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(ROOT),
            "SYSFS_PATH": str(folder),
            "ISN_CONTROLLER": self.controller.address,
        }
        self.set_device(0)
        self.set_device(1)
        self.set_kernel({})

    def set_device(self, index, driver="mlx5_core", link="Ethernet", kind="RoCE v2", gid=None):
        device = self.folder / f"class/infiniband/dev{index}"
        files = {
            "link_layer": link,
            "gid_attrs/types/3": kind,
            "gids/3": gid or f"0000:0000:0000:0000:0000:ffff:0a00:010{index + 1}",
        }
        for name, text in files.items():
            file = device / "ports/1" / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{text}\n")
        (device / "device").mkdir(exist_ok=True)
        (device / "device/driver").unlink(missing_ok=True)
        (device / "device/driver").symlink_to(f"../../bus/pci/drivers/{driver}")

    def set_kernel(self, pairs):
        """Say what netlink shows: the arguments of `kernel.reply`, by number or for "*"."""
        fresh = self.folder / "fresh.json"
        fresh.write_text(json.dumps(pairs))
        fresh.replace(self.folder / "kernel.json")

    def start_agent(self, *options, wait_for_controller=True, **variables):
        command = [*AGENT, "serve", "--no-lldp", "--socket", self.socket, *options]
        log = self.folder / "agent.log"
        self.said = log.read_text
        with log.open("w") as file:
            self.agent = self.enter_context(
                started(*command, stderr=file, env=self.environment | variables)
            )

        def ready():
            assert self.agent.poll() is None, self.said()
            with socket.socket(socket.AF_UNIX) as probe:
                listening = probe.connect_ex(str(self.socket)) == 0
            word = "connected to the controller" if wait_for_controller else "no controller"
            return listening and word in self.said()

        eventually(ready)

    def start_rank(self, program="opened", within=(), **variables):
        ours = {"LD_PRELOAD": str(LIBRARY), "ISN_AGENT": str(self.socket), "ISN_JOB": "train"}
        environment = self.environment | ours | variables
        environment = {name: value for name, value in environment.items() if value is not None}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = started(*within, self.programs / program, env=environment, **pipes)
        return Rank(self.enter_context(process))
