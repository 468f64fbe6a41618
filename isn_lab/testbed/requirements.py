"""What the lab needs from the machine, and what to do when it is missing."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping

from isn_controller.errors import UnavailableError

#: Programs, by the Debian or Ubuntu package that has them.
PACKAGES = {
    "openvswitch-switch": ("ovs-vswitchd", "ovsdb-server", "ovsdb-tool", "ovs-vsctl", "ovs-ofctl"),
    "mininet": ("mnexec",),
    "net-tools": ("ifconfig",),
    "iproute2": ("ip", "tc"),
    "ethtool": ("ethtool",),
    "util-linux": ("unshare",),
    "mount": ("mount",),
}
UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child"]


def require_root() -> None:
    if os.geteuid():
        raise UnavailableError(
            f"the lab makes network namespaces, which takes root; run: sudo {sys.argv[0]} …"
        )


def require_packages(packages: Mapping[str, tuple[str, ...]]) -> None:
    if missing := [name for name, tools in packages.items() if not all(map(shutil.which, tools))]:
        require_root()  # an ordinary user's PATH lacks the sbin folders
        raise UnavailableError(f"the lab needs more; run: sudo apt-get install {' '.join(missing)}")


def check_machine() -> None:
    if sys.platform != "linux":
        raise UnavailableError("the lab runs on Linux only")
    require_packages(PACKAGES)
    require_root()
    if not os.path.exists("/dev/net/tun"):
        raise UnavailableError("Open vSwitch needs /dev/net/tun; run: sudo modprobe tun")
    trial = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True)
    if trial.returncode:
        raise UnavailableError(
            f"cannot make namespaces ({trial.stderr.strip()}); a container must be privileged"
        )
