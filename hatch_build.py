"""Compiles the verbs shim when the package is built. `python hatch_build.py` does it alone."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent
SOURCE = ROOT / "agents/isn_agent/rdma/shim"
LIBRARY = SOURCE / "libisn_verbs.so"

_FLAGS = [
    *("-std=gnu11", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-fvisibility=hidden"),
    # The wrapper of dlvsym must end in a jump.
    *("-O2", "-foptimize-sibling-calls"),
    # Not linked with the C library, its references have no version, and bind in any glibc from
    # 2.17. These flags also keep out the symbols that musl lacks.
    *("-nodefaultlibs", "-U_FORTIFY_SOURCE", "-ftls-model=initial-exec"),
    "-Wl,-z,now,-z,relro,-z,nodelete,--no-as-needed",
]
_LIBRARIES = ["-l:libdl.so.2", "-l:libpthread.so.0", "-lgcc"]


def compile_shim(library: Path) -> bool:
    """Tell whether there was a compiler that works. If it fails on the shim, so does the build."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if sys.platform != "linux" or not shutil.which(compiler[0]):
        return False
    trial = [*compiler, "-x", "c", "-", "-o", os.devnull, "-lc", *_LIBRARIES]
    program = b"#include <link.h>\nint main(void) { return 0; }"
    if subprocess.run(trial, input=program, capture_output=True).returncode:
        return False
    # A running job may have the old file mapped, so it is replaced and not written over.
    fresh = library.with_suffix(f".{os.getpid()}.so")
    exports = f"-Wl,--version-script={SOURCE / 'exports.map'}"
    sources = sorted(SOURCE.glob("*.c"))
    subprocess.run([*compiler, *_FLAGS, exports, *sources, *_LIBRARIES, "-o", fresh], check=True)
    fresh.replace(library)
    return True


def get_build_hook() -> type:
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class ShimHook(BuildHookInterface):
        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            editable = version == "editable"
            self.folder = None if editable else tempfile.TemporaryDirectory()
            library = Path(self.folder.name, LIBRARY.name) if self.folder else LIBRARY
            if not compile_shim(library):
                self.app.display_warning("no C compiler, so RoCE jobs will not be steered")
            elif not editable:
                place = LIBRARY.relative_to(ROOT / "agents")
                build_data["force_include"][str(library)] = str(place)
                platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
                build_data["tag"] = f"py3-none-{platform}"
                build_data["pure_python"] = False

    return ShimHook


if __name__ == "__main__" and not compile_shim(LIBRARY):
    sys.exit("no C compiler: install gcc and the C library's headers, or set CC")
