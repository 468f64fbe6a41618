"""Builds the host side. Run as a script, it compiles the C libraries in place, if stale."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

AGENTS = Path(__file__).resolve().parent


class Library(NamedTuple):
    path: str  # under agents/, beside its sources
    flags: tuple[str, ...]
    without_it: str

    @property
    def folder(self) -> Path:
        return (AGENTS / self.path).parent

    @property
    def sources(self) -> list[Path]:
        return sorted(self.folder.glob("*.c"))


LIBRARIES = [
    Library(
        "isn_agent/rdma/shim/libisn_verbs.so",
        (
            *("-O2", "-foptimize-sibling-calls"),  # the wrapper of dlvsym must end in a jump
            "-ftls-model=initial-exec",  # musl allows this only in a preloaded library
            "-Wl,--version-script=exports.map",
        ),
        without_it="RoCE jobs will not be steered",
    ),
    Library("synccl/native/libsynccl.so", ("-O3",), without_it="SynCCL will be slower"),
]

_FLAGS = [
    *("-std=gnu11", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-fvisibility=hidden"),
    # Not linked with the C library, its references have no version, and bind in any glibc from
    # 2.17. These flags also keep out the symbols that musl lacks.
    *("-nodefaultlibs", "-U_FORTIFY_SOURCE"),
    "-Wl,-z,now,-z,relro,-z,nodelete,--no-as-needed",
]
_LINKED = ["-l:libdl.so.2", "-l:libpthread.so.0", "-lgcc"]


def find_compiler() -> list[str] | None:
    """Return the command of a C compiler that has the C library's headers and can link."""
    name, *words = shlex.split(os.environ.get("CC") or "cc")
    found = shutil.which(name)
    if sys.platform != "linux" or not found:
        return None
    compiler = [os.path.abspath(found), *words]
    trial = [*compiler, "-x", "c", "-", "-o", os.devnull, "-lc", *_LINKED]
    program = b"#include <link.h>\nint main(void) { return 0; }"
    failed = subprocess.run(trial, input=program, capture_output=True).returncode
    return None if failed else compiler


def compile_library(compiler: list[str], library: Library, output: Path) -> None:
    # A running job may have the old file mapped, so it is replaced and not written over.
    fresh = output.with_suffix(f".{os.getpid()}.so")
    sources = [source.name for source in library.sources]
    command = [*compiler, *_FLAGS, *library.flags, *sources, *_LINKED, "-o", str(fresh)]
    subprocess.run(command, cwd=library.folder, check=True)
    fresh.replace(output)


def _with_sources() -> list[Library]:
    return [library for library in LIBRARIES if library.sources]


def _is_stale(library: Library) -> bool:
    output = AGENTS / library.path
    if not output.exists():
        return True
    inputs = [Path(__file__), *filter(Path.is_file, library.folder.iterdir())]
    return any(path.stat().st_mtime > output.stat().st_mtime for path in inputs)


def libraries_hook() -> type:
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class LibrariesHook(BuildHookInterface):  # type: ignore[type-arg]
        """With no compiler the wheel is pure Python. A compiler that fails stops the build."""

        prefix = ""  # where the wheel has the host side

        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            self.scratch = tempfile.TemporaryDirectory()
            compiler = find_compiler()
            for library in _with_sources():
                if not compiler:
                    self.app.display_warning(f"no C compiler, so {library.without_it}")
                elif version == "editable":
                    compile_library(compiler, library, AGENTS / library.path)
                else:
                    output = Path(self.scratch.name, Path(library.path).name)
                    compile_library(compiler, library, output)
                    build_data["force_include"][str(output)] = self.prefix + library.path
                    platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
                    build_data["tag"] = f"py3-none-{platform}"
                    build_data["pure_python"] = False

    return LibrariesHook


def _from_repository(name: str, folder: str) -> Path:
    """Return a file that the repository keeps outside agents/, and an sdist at its top."""
    for path in (AGENTS / name, AGENTS.parent / folder / name):
        if path.exists():
            return path
    raise FileNotFoundError(
        f"{path} is missing; build agents/ inside ISN's repository, or from its sdist"
    )


def get_build_hook() -> type:
    class HostHook(libraries_hook()):  # type: ignore[misc]
        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            api = _from_repository("isn", "proto/generated")
            licence = str(_from_repository("LICENSE", "."))
            if self.target_name == "sdist":
                build_data["force_include"] |= {str(api): "isn", licence: "LICENSE"}
                return
            super().initialize(version, build_data)
            build_data["force_include"][str(api)] = "isn"
            if not self.metadata.core.license_files:
                build_data["extra_metadata"][licence] = "LICENSE"

    return HostHook


def main() -> None:
    for library in filter(_is_stale, _with_sources()):
        compiler = find_compiler()
        if not compiler:
            sys.exit("no C compiler: install gcc and the C library's headers, or set CC")
        compile_library(compiler, library, AGENTS / library.path)


if __name__ == "__main__":
    main()
