"""Getting the verbs shim into a job."""

import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from isn_agent.linux.rdma_ports import devices_folder

LIBRARY = Path(__file__).with_name("shim") / "libisn_verbs.so"
#: The shim looks for this beside itself.
SOCKET_NAME = "agent.sock"
_SEPARATORS = re.compile("[ :]")
_SANITIZER = re.compile(r"lib\w+san\.so|libclang_rt\.")


class NoShimError(Exception):
    pass


def host_has_roce() -> bool:
    for file in devices_folder().glob("*/ports/*/link_layer"):
        with suppress(OSError):
            if file.read_text().strip() == "Ethernet":
                return True
    return False


def installed() -> Path:
    if not LIBRARY.exists():
        raise NoShimError(
            "ISN was installed without a C compiler, so it lacks the verbs shim; install gcc and "
            "the C library's headers, then repeat your `pip install` with "
            "--force-reinstall --no-deps --no-cache-dir"
        )
    return LIBRARY


def added_to(preloads: str) -> str:
    """Return LD_PRELOAD with the shim first, where it sees the program's own calls.

    Only a sanitizer stays before it, since that wants to be first.
    """
    shim = str(installed())
    if _SEPARATORS.search(shim):
        raise NoShimError(
            f"LD_PRELOAD cannot hold {shim}; install ISN in a path with no space or colon"
        )
    entries = [entry for entry in _SEPARATORS.split(preloads) if entry]
    entries = [entry for entry in entries if os.path.basename(entry) != LIBRARY.name]
    place = 1 if entries and _SANITIZER.search(entries[0]) else 0
    entries.insert(place, shim)
    return ":".join(entries)


def copy_to(folder: Path) -> None:
    """Running jobs have the old copy mapped, so it is replaced and never written over."""
    with installed().open("rb") as source, tempfile.TemporaryDirectory(dir=folder) as scratch:
        fresh = Path(scratch, LIBRARY.name)
        with fresh.open("wb") as copy:
            shutil.copyfileobj(source, copy)
        fresh.chmod(0o755)
        fresh.replace(folder / LIBRARY.name)
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise NoShimError("it is mounted noexec; give another folder with --shim-folder")
