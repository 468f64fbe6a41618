"""Every way to install, each in a new environment, and what it takes on disk. Needs an index.

python -m benchmarks.install [--python PYTHON] [host] [lowest] [full] [both]

`lowest` pins the host side's dependencies to their stated minimum. Give it the oldest Python too.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.targets import print_table
from tests.support.clients import Operator
from tests.support.processes import ROOT, agent, daemon, eventually, started

ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
NO_COMPILER = {"CC": "no-such-compiler"}
NEWER = "99.0"
Variables = dict[str, str] | None

_CHECK_PLUGINS = """
from importlib.metadata import entry_points
from synccl.islands.choice import ENTRY_POINTS
assert callable(entry_points(group="torch.backends")["synccl"].load())
assert entry_points(group=ENTRY_POINTS).names >= {"gloo", "nccl", "rccl", "xccl", "mpi"}
"""
_LOAD_LIBRARIES = """
import ctypes, pathlib, isn_agent, synccl
for package in (isn_agent, synccl):
    for library in pathlib.Path(package.__file__).parent.rglob("*.so"):
        print(ctypes.CDLL(str(library))._name.rpartition("/")[2])
"""
_ANNOUNCE = """
from isn_agent import Client
with Client(job="installed") as isn:
    isn.steer("10.0.1.1", "10.0.2.1", 4791)
    input()
"""


def output(*command: object, cwd: Path = Path("/"), variables: Variables = None) -> str:
    words = list(map(str, command))
    environment = ENVIRONMENT | (variables or {})
    done = subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"FAILED: {' '.join(words)}\n{done.stdout}{done.stderr}")
    return done.stdout


def expect(found: object, wanted: object) -> None:
    if found != wanted:
        sys.exit(f"FAILED: expected {wanted!r}, and found {found!r}")


class Checkout:
    """A repository that holds the working tree's files, and nothing that was built."""

    def __init__(self, folder: Path, version: str | None = None) -> None:
        self.folder = folder
        for name in output("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
            if (ROOT / name).is_file():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, folder / name)
        file = folder / "agents/isn_common/version.py"
        [stated] = re.findall('VERSION = "(.*)"', file.read_text())
        self.version = version or stated
        file.write_text(file.read_text().replace(stated, self.version))
        author = ["-c", "user.name=ISN", "-c", "user.email=isn@example.invalid"]
        for words in (["init"], ["add", "."], [*author, "commit", "-m", "A copy"]):
            output("git", *words, cwd=folder)
        self.libraries = len({source.parent for source in folder.glob("agents/**/*.c")})

    def build(self, part: str, target: str) -> Path:
        built = Path(tempfile.mkdtemp(dir=self.folder.parent))
        hatchling = [sys.executable, "-m", "hatchling", "build"]
        output(*hatchling, "-t", target, "-d", built, cwd=self.folder / part)
        return next(built.iterdir())


class Environment:
    def __init__(self, python: str, scratch: Path) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        output(python, "-m", "venv", self.folder)
        self._empty_bytes = self._bytes()

    def run(self, program: str, *words: object, variables: Variables = None) -> str:
        return output(self.folder / "bin" / program, *words, variables=variables)

    def _bytes(self) -> int:
        return int(output("du", "-sb", self.folder).split()[0])

    def megabytes(self) -> int:
        return round((self._bytes() - self._empty_bytes) / 1e6)

    def check_modules(self, version: str, libraries: int) -> None:
        self.run("pip", "check")
        expect(self.run("python", "-m", "isn_agent", "--version"), f"isn-agent {version}\n")
        self.run("python", "-c", _CHECK_PLUGINS)
        expect(len(self.run("python", "-c", _LOAD_LIBRARIES).split()), libraries)

    def check_host(self, version: str, libraries: int) -> None:
        self.check_modules(version, libraries)
        for program in ("isn-agent", "synccl"):
            expect(self.run(program, "--version"), f"{program} {version}\n")
            self.run(program, "-h")
        if libraries:
            expect(Path(self.run("isn-agent", "shim")).is_relative_to(self.folder), True)
        expect(self.run("isn-agent", "run", "--", "echo", "ran"), "ran\n")
        self.run("synccl", "bench", "--maxbytes", "1M", "--iters", "1")  # it checks the sums

    def check_tools(self, version: str) -> None:
        for program in ("isn", "isn-lab"):
            expect(self.run(program, "--version"), f"{program} {version}\n")
        self.run("isn", "topology", "check", "leaf-spine-8")
        self.run("python", "-c", "import isn_controller.daemon")

    def check_agent(self) -> None:
        """A rank's flow goes by this agent to the checkout's controller."""
        socket, programs = self.folder / "agent.sock", self.folder / "bin"
        variables = ENVIRONMENT | {"ISN_AGENT": str(socket)}
        with (
            daemon("leaf-spine-8") as controller,
            agent(controller.address, socket, program=programs / "isn-agent"),
            started(programs / "python", "-c", _ANNOUNCE, env=variables, stdin=subprocess.PIPE),
        ):
            flows = eventually(Operator(controller.address).flows)
        expect([flow["job"] for flow in flows], ["installed"])


class Trials:
    def __init__(self, python: str, scratch: Path) -> None:
        self._python, self._scratch = python, scratch
        self._checkout = Checkout(scratch / "checkout")
        self.sizes: list[tuple[str, str, int]] = []

    def _install(
        self, part: str, way: str, *words: object, variables: Variables = None
    ) -> Environment:
        print(f"{part} from {way}", flush=True)
        environment = Environment(self._python, self._scratch)
        environment.run("pip", "install", *words, variables=variables)
        self.sizes.append((part, way, environment.megabytes()))
        libraries = 0 if variables else self._checkout.libraries
        environment.check_host(self._checkout.version, libraries)
        if part == ".":
            environment.check_tools(self._checkout.version)
        return environment

    def _every_way(self, part: str) -> None:
        checkout = self._checkout
        url = f"git+{checkout.folder.as_uri()}" + ("" if part == "." else f"#subdirectory={part}")
        ways = {
            "its folder": checkout.folder / part,
            "a wheel": checkout.build(part, "wheel"),
            "an sdist": checkout.build(part, "sdist"),
            "a git URL": url,
        }
        for way, source in ways.items():
            shutil.rmtree(self._install(part, way, source).folder)
        bare = self._install(
            part, "its folder, with no compiler", ways["its folder"], variables=NO_COMPILER
        )
        shutil.rmtree(bare.folder)

    def host(self) -> None:
        self._every_way("agents")

    def full(self) -> None:
        self._every_way(".")

    def lowest(self) -> None:
        folder = self._checkout.folder / "agents"
        [stated] = re.findall(
            r"^dependencies = (.*)", (folder / "pyproject.toml").read_text(), re.M
        )
        pins = re.findall('"(.*?)"', stated.replace(">=", "=="))
        self._install("agents", f"its folder, with {' '.join(pins)}", folder, *pins).check_agent()

    def both(self) -> None:
        """Take one environment through each order of installing, upgrading and removing."""
        old, new = self._checkout, Checkout(self._scratch / "newer", NEWER)
        wheels = {
            (name, checkout): checkout.build(part, "wheel")
            for name, part in (("isn", "."), ("isn-host", "agents"))
            for checkout in (old, new)
        }
        environment = Environment(self._python, self._scratch)
        for first, second in (("isn-host", "isn"), ("isn", "isn-host")):
            installed: dict[str, Checkout] = {}
            steps = [(first, old), (second, old), (first, new), (second, new), (first, None)]
            for name, checkout in steps:
                print(f"{name} {checkout.version if checkout else 'removed'}", flush=True)
                if checkout:
                    environment.run("pip", "install", wheels[name, checkout])
                    installed[name] = checkout
                else:
                    environment.run("pip", "uninstall", "--yes", name)
                    del installed[name]
                version = installed.get("isn", installed.get("isn-host", old)).version
                if "isn" in installed:
                    environment.check_tools(version)
                if not checkout:  # pip took the two launchers with it
                    environment.check_modules(version, old.libraries)
                    again = ["--force-reinstall", "--no-deps", wheels[second, new]]
                    environment.run("pip", "install", *again)
                environment.check_host(version, old.libraries)
            environment.run("pip", "uninstall", "--yes", second)
            ours = ("lib/*/site-packages/isn*", "lib/*/site-packages/synccl*", "bin/isn*")
            expect([path for pattern in ours for path in environment.folder.glob(pattern)], [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("parts", nargs="*", default=["host", "lowest", "full", "both"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        trials = Trials(options.python, Path(scratch))
        parts = {
            part.__name__: part for part in (trials.host, trials.lowest, trials.full, trials.both)
        }
        if unknown := set(options.parts) - parts.keys():
            parser.error(f"no part is called {unknown.pop()}; choose from {', '.join(parts)}")
        for name in options.parts:
            parts[name]()
    python = output(options.python, "--version").strip()
    header = ("installed", "from", "MB, with dependencies")
    print(f"All worked, on {python}.")
    if trials.sizes:
        print_table("Measured sizes", [header, *trials.sizes])


if __name__ == "__main__":
    main()
