"""The guest's process 1. It sets up the NICs as its standard input says, and serves commands."""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
from pathlib import Path

from isn_lab.guest import commands, marks

_SETTINGS = {
    # Every packet from the fabric has a source address that is local here.
    "ipv4/conf/all/accept_local": 1,
    "ipv4/conf/all/arp_ignore": 1,
    "ipv4/conf/all/arp_announce": 2,
    "ipv4/tcp_no_metrics_save": 1,
    "ipv4/neigh/default/gc_thresh2": 4096,
    "ipv4/neigh/default/gc_thresh3": 8192,
    # The links have no IPv6, and its chatter would only wake the guest.
    "ipv6/conf/default/router_solicitations": 0,
}


def main() -> None:
    setup = json.load(sys.stdin)
    socket.sethostname("isn-lab-guest")
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    resource.setrlimit(resource.RLIMIT_NOFILE, (65_536, 65_536))
    for key, value in _SETTINGS.items():
        Path("/proc/sys/net", key).write_text(str(value))
    for program in ("ip", "rdma"):
        lines = "".join(f"{line}\n" for line in setup[program])
        subprocess.run([program, "-b", "-"], input=lines, text=True, check=True)
    for device in Path("/dev/infiniband").iterdir():
        device.chmod(0o666)  # as udev would
    for mark in setup["marks"]:
        marks.create_cgroup(mark)

    listener = socket.create_server((setup["address"], commands.PORT), backlog=256)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps children and orphans
    while True:
        with listener.accept()[0] as control:
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                listener.close()
                try:
                    commands.serve(control)
                except Exception:
                    sys.excepthook(*sys.exc_info())
                os._exit(0)


if __name__ == "__main__":
    main()
