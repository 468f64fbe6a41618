"""A private Open vSwitch with the user-space datapath, which needs no kernel module."""

import os
import socket
import struct
from pathlib import Path

from isn_controller.errors import UnavailableError
from isn_lab.testbed.linux import FAVOURED, copy_descriptor, run
from isn_lab.testbed.sandbox import RUN_DIR

OVS_DIR = RUN_DIR / "ovs"
ENVIRONMENT = {f"OVS_{name}DIR": str(OVS_DIR) for name in ("RUN", "DB", "LOG", "SYSCONF")}
_INERT_FRAME = "020000000001" * 2 + "88b5" + "00" * 46
_SO_SNDBUFFORCE, _SO_RCVBUFFORCE = 32, 33


def start() -> int:
    """Start the database and the switch daemon, and return the daemon's process id."""
    os.environ.update(ENVIRONMENT)
    OVS_DIR.mkdir()
    daemon = ["--detach", "--pidfile", "--log-file"]
    run(["ovsdb-tool", "create", f"{OVS_DIR}/conf.db"])
    run(["ovsdb-server", f"{OVS_DIR}/conf.db", f"--remote=punix:{OVS_DIR}/db.sock", *daemon])
    run(["ovs-vsctl", "--no-wait", "init"])
    run([*FAVOURED, "ovs-vswitchd", "--disable-system", *daemon])
    return int((OVS_DIR / "ovs-vswitchd.pid").read_text())


def set_mtu(interfaces: list[str], mtu: int) -> None:
    each = (["--", "set", "Interface", name, f"mtu_request={mtu}"] for name in interfaces)
    run(["ovs-vsctl", *(word for words in each for word in words)])


def widen_packet_sockets(pid: int, bridge: str) -> None:
    """Make each port's queue the only place where the switch drops packets.

    The daemon sends on all ports through one packet socket, and a queued packet counts against
    that socket's buffer. At its default size, two full ports would cause drops on all others.
    """
    # That socket is opened by the first packet sent.
    first = f"in_port=controller packet={_INERT_FRAME} actions=all"
    run(["ovs-ofctl", "--protocols=OpenFlow13", "packet-out", bridge, first])
    pidfd = os.pidfd_open(pid)
    try:
        for entry in Path(f"/proc/{pid}/fd").iterdir():
            if entry.is_socket():
                with socket.socket(fileno=copy_descriptor(pidfd, int(entry.name))) as sock:
                    if sock.family == socket.AF_PACKET:
                        sock.setsockopt(
                            socket.SOL_SOCKET, _SO_SNDBUFFORCE, struct.pack("i", 1 << 28)
                        )
                        sock.setsockopt(
                            socket.SOL_SOCKET, _SO_RCVBUFFORCE, struct.pack("i", 1 << 21)
                        )
    except OSError as error:
        raise UnavailableError(f"cannot size Open vSwitch's buffers: {error}") from None
    finally:
        os.close(pidfd)
