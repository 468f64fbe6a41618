"""The guest's view of this machine's files.

All come over 9p, where each look-up is a round trip to QEMU. Users' folders are left uncached, so
that both sides see each other's writes at once. The system, Python and ISN are cached, and the
files that the agent and the ranks import are copied into the guest's memory in one piece. That
copy is the upper layer of an overlay, so writes to those folders stay in the guest.
"""

import os
import shlex
import subprocess
import sys
import tarfile
from importlib.util import find_spec
from pathlib import Path

from isn_lab.guest.downloads import NCCL
from isn_lab.testbed.sandbox import RUN_DIR

#: The shared /tmp cannot hold a Unix socket.
TEMPORARY = "/run/tmp"
_PRELOADED = RUN_DIR / "preloaded.tar"
_SYSTEM_FOLDERS = ("/bin", "/etc", "/lib", "/lib64", "/sbin", "/usr")
_OWN_PACKAGES = ("isn", "isn_agent", "isn_common", "isn_lab")
#: By mount point, parents first.
_PRIVATE = {
    "/proc": "proc",
    "/sys": "sysfs",
    "/sys/fs/cgroup": "cgroup2",
    "/dev": "devtmpfs",
    "/dev/pts": "devpts",
    "/dev/shm": "tmpfs",
    "/run": "tmpfs",
    TEMPORARY: "tmpfs",
}
_LIST_IMPORTS = """
import sys, isn_agent.cli, isn_agent.daemon.service, isn_lab.guest.init, isn_lab.nccl.job
for module in list(sys.modules.values()):
    print(getattr(module, "__file__", ""), getattr(module, "__cached__", ""), sep="\\n")
for line in open("/proc/self/maps"):
    print(line.split(maxsplit=5)[-1], end="")
"""


def prepare_root() -> list[str]:
    """Return shell lines that build the guest's root at /root, given this machine's at /host."""
    _pack_imports()
    cached = "trans=virtio,version=9p2000.L,msize=512000,cache=loose,ro"
    layers = "lowerdir=/cached,upperdir=/memory/upper,workdir=/memory/work"
    commands = [
        ["mkdir", "-p", "/cached", "/memory", "/programs", "/root"],
        ["mount", "-t", "9p", "-o", cached, "cached", "/cached"],
        ["mount", "-t", "tmpfs", "tmpfs", "/memory"],
        ["mkdir", "/memory/upper", "/memory/work"],
        ["tar", "-xf", f"/cached{_PRELOADED}", "-C", "/memory/upper"],
        ["mount", "-t", "overlay", "-o", layers, "overlay", "/programs"],
        ["mount", "--bind", "/programs", "/root"],
    ]
    for source, folders in (("/host", _users_folders()), ("/programs", _program_folders())):
        commands += [["mount", "--bind", source + folder, f"/root{folder}"] for folder in folders]
    for folder, kind in _PRIVATE.items():
        commands.append(["mkdir", "-p", f"/root{folder}"])
        commands.append(["mount", "-t", kind, kind, f"/root{folder}"])
    commands.append(["ln", "-s", "/proc/self/fd", "/root/dev/fd"])
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        commands.append(["ln", "-s", f"/proc/self/fd/{number}", f"/root/dev/{name}"])
    return [shlex.join(["/busybox", *command]) for command in commands]


def _pack_imports() -> None:
    """Importing out here also compiles the bytecode, which would take the guest a minute."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    listed = subprocess.check_output([sys.executable, "-c", _LIST_IMPORTS], env=environment)
    names = [os.fsdecode(name) for name in listed.splitlines() if name.startswith(b"/")]
    files = {os.path.realpath(name) for name in names if os.path.isfile(name)}
    with tarfile.open(_PRELOADED, "w", format=tarfile.GNU_FORMAT, dereference=True) as archive:
        for file in sorted(files):
            archive.add(file)


def _users_folders() -> list[str]:
    folders = [str(path) for path in Path("/").iterdir() if path.is_dir() and not path.is_symlink()]
    return [folder for folder in folders if folder not in (*_SYSTEM_FOLDERS, *_PRIVATE)]


def _program_folders() -> list[str]:
    folders = [sys.base_prefix, sys.prefix, str(NCCL)]
    for package in _OWN_PACKAGES:
        if spec := find_spec(package):
            folders += spec.submodule_search_locations or []
    return sorted({os.path.realpath(folder) for folder in folders if os.path.isdir(folder)})
