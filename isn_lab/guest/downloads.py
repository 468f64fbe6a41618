"""What the RoCE lab needs beyond the plain one, fetched through apt and pip on first use.

The guest's kernel is unpacked into a cache folder and never installed, so this machine's kernel,
/boot and boot loader stay as they are.
"""

import fcntl
import os
import platform
import shutil
import subprocess
import sys
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from isn_controller.errors import UnavailableError
from isn_lab.nccl import exchange
from isn_lab.testbed.requirements import check_machine

NCCL_RELEASE = "2.32.7"
CACHE = Path(os.environ.get("ISN_LAB_CACHE") or "/var/cache/isn-lab").resolve()
#: Its number rises when what the folder holds changes.
BOOT = CACHE / "boot-2"
KERNEL, INITRAMFS = BOOT / "vmlinuz", BOOT / "initramfs"
NCCL = CACHE / f"nccl-{NCCL_RELEASE}"
_EXCHANGE_VERSION = zlib.crc32(exchange.SOURCE.read_bytes() + str(exchange.COMPILE).encode())
EXCHANGE = CACHE / f"exchange-{_EXCHANGE_VERSION:08x}" / "libexchange.so"

#: The guest runs this machine's programs. None of these packages starts a service.
_PACKAGES = ("ibverbs-providers", "ibverbs-utils", "iputils-ping", "perftest")
_TOOLS = ("binutils", "gcc", "kmod", "libc6-dev", "qemu-system-x86")
_MODULES = ("virtio_pci", "virtio_net", "9pnet_virtio", "9p", "overlay", "crc32_generic")
_MODULES_FOR_JOBS = ("rdma_rxe", "ib_uverbs", "rdma_ucm", "tcp_diag", "udp_diag", "tcp_bbr")
#: It mounts this machine's root, and runs the script that the kernel's command line names there.
_INIT = """#!/busybox sh
set -e
for module in /modules/*; do /busybox insmod $module; done
/busybox mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,cache=mmap root /host
. /host$script
"""


def fetch_machine(say: Callable[[str], None]) -> None:
    """Make sure of QEMU, the verbs libraries and the guest's kernel."""
    check_machine()
    if platform.machine() != "x86_64" or platform.freedesktop_os_release()["ID"] != "debian":
        raise UnavailableError("--nics roce needs Debian on x86-64")
    if missing := [name for name in (*_TOOLS, *_PACKAGES) if not _is_installed(name)]:
        say(f"installing {', '.join(missing)}")
        _apt(["install", "--yes", "--no-install-recommends", *missing])
    _cached(BOOT, _build_boot_files, lambda: say(f"unpacking Debian's kernel into {BOOT}"))


def fetch_nccl(say: Callable[[str], None]) -> None:
    _cached(NCCL, _unpack_nccl, lambda: say(f"unpacking NCCL {NCCL_RELEASE} into {NCCL}"))
    _cached(EXCHANGE.parent, _compile_exchange, lambda: say("compiling the ranks' data path"))


def guest_versions() -> dict[str, str]:
    return {
        "nccl": NCCL_RELEASE,
        "qemu": _run(["qemu-system-x86_64", "--version"]).split()[3],
        "guest linux": KERNEL.resolve().name.removeprefix("vmlinuz-"),
    }


def _cached(folder: Path, build: Callable[[Path, Path], None], say: Callable[[], None]) -> None:
    """Have `build` fill a folder, given one for scratch. It appears whole or not at all."""
    try:
        CACHE.mkdir(parents=True, exist_ok=True)
        with (CACHE / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if folder.exists():
                return
            say()
            for abandoned in CACHE.glob("partial-*"):
                shutil.rmtree(abandoned)
            with TemporaryDirectory(prefix="partial-", dir=CACHE) as scratch:
                result = Path(scratch, "result")
                result.mkdir()
                build(result, Path(scratch))
                result.rename(folder)
    except OSError as error:
        raise UnavailableError(
            f"cannot fill {folder}: {error.strerror}; set ISN_LAB_CACHE to a folder with 1 GB free"
        ) from None


def _build_boot_files(result: Path, scratch: Path) -> None:
    _download_kernel(scratch)
    unpacked = scratch / "unpacked"
    for package in scratch.glob("*.deb"):
        _run(["dpkg-deb", "--extract", package, unpacked])
    (kernel,) = unpacked.glob("boot/vmlinuz-*")
    shutil.copy(kernel, result)
    (result / KERNEL.name).symlink_to(kernel.name)

    tree = scratch / "initramfs"
    for name in ("modules", "host"):
        (tree / name).mkdir(parents=True)
    shutil.copy(next(unpacked.glob("**/bin/busybox")), tree)
    for place, module in enumerate(_modules(unpacked, kernel.name.removeprefix("vmlinuz-"))):
        shutil.copy(module, tree / "modules" / f"{place:02}-{module.name}")
    (tree / "init").write_text(_INIT)
    (tree / "init").chmod(0o755)
    pack = './busybox find . | ./busybox cpio -o -H newc > "$0"'
    _run(["sh", "-ec", pack, result / INITRAMFS.name], tree)


def _download_kernel(folder: Path) -> None:
    def download() -> None:
        listed = _run(["apt-cache", "depends", "linux-image-amd64"]).split()
        images = [name for name in listed[1:] if name.startswith("linux-image-")]
        if not images:
            raise UnavailableError("apt has no linux-image-amd64; --nics roce needs Debian's")
        _run(["apt-get", "download", images[0], "busybox-static"], folder)

    _with_fresh_lists(download)


def _modules(unpacked: Path, release: str) -> list[Path]:
    """Return the guest's modules, each after those that it needs."""
    base = next(unpacked.glob(f"**/lib/modules/{release}")).parents[2]
    _run(["depmod", "--basedir", base, release])
    where = ["--dirname", str(base), "--set-version", release, "--config", os.devnull]
    plan = _run(["modprobe", *where, "--show-depends", "--all", *_MODULES, *_MODULES_FOR_JOBS])
    files = [line.partition(" ")[2] for line in plan.splitlines() if line.startswith("insmod ")]
    return [Path(file.strip()) for file in dict.fromkeys(files)]


def _unpack_nccl(result: Path, scratch: Path) -> None:
    options = ["--no-deps", "--only-binary=:all:", "--target", str(scratch / "wheel")]
    _run([sys.executable, "-m", "pip", "install", *options, f"nvidia-nccl-cu12=={NCCL_RELEASE}"])
    library = (scratch / "wheel/nvidia/nccl/lib/libnccl.so.2").rename(result / "libnccl.so.2")
    # The transport's table is not exported, so it is found by its distance from a symbol that is.
    symbols = (line.split() for line in _run(["nm", "--defined-only", library]).splitlines())
    address = {row[-1]: row[0] for row in symbols if row}
    distance = int(address["ncclNetIb"], 16) - int(address["ncclGetVersion"], 16)
    (result / "distance").write_text(str(distance))


def _compile_exchange(result: Path, scratch: Path) -> None:
    _run([*exchange.COMPILE, exchange.SOURCE, "-o", result / EXCHANGE.name], scratch)


def _is_installed(package: str) -> bool:
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status}", package]
    return subprocess.run(query, capture_output=True).stdout.startswith(b"installed")


def _apt(arguments: list[str]) -> None:
    _with_fresh_lists(lambda: _run(["apt-get", "-o", "DPkg::Lock::Timeout=120", *arguments]))


def _with_fresh_lists(action: Callable[[], object]) -> None:
    """A new machine has no package lists, and old ones name files that are gone."""
    try:
        action()
    except UnavailableError:
        _run(["apt-get", "update"])
        action()


def _run(command: Sequence[str | Path], folder: Path | None = None) -> str:
    done = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        line = " ".join(map(str, command))
        raise UnavailableError(f"`{line}` failed:\n{done.stderr.strip()[-2000:]}")
    return done.stdout
