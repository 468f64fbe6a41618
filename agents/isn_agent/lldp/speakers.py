"""Whether the agent may speak LLDP on a port.

A switch that hears two speakers on one port ignores the DCBX of both, and may turn PFC off. So the
agent keeps silent wherever there is another speaker, or may be one that the host cannot hear.
"""

import errno
import os
import socket
from array import array
from contextlib import suppress
from pathlib import Path
from struct import pack

from isn_agent.linux import processes
from isn_agent.linux.interfaces import Interface
from isn_common import lldp, netlink

#: Other speakers send every 30 s by default.
LISTEN_SECONDS = 35.0
_MIN_SILENCE_SECONDS = 120
_FRAMES_AT_ONCE = 256
_DAEMONS = {"lldpd", "lldpad", "ladvd"}
#: It holds no socket between frames, and speaks only with EmitLLDP. /proc cuts its name short.
_NETWORKD = "systemd-network"
#: Interfaces that are a cable's end. VLANs, macvlans, bonds and bridges share another's cable.
_PORT_KINDS = ("", "veth", "tun")
_ALL_PROTOCOLS, _SO_ATTACH_FILTER = 3, 26
_RTM_GETDCB, _DCB_GET_DCBX, _DCB_NAME, _DCB_MODE = 78, 22, 1, 14
#: Negotiated by the host, by firmware, as CEE or as IEEE. mlx5's firmware sets only the last two.
_DCBX_MODES = 0x0F
#: Classic BPF that passes outgoing LLDP only: opcode, jump if true, jump if false, operand.
_OUTGOING_LLDP = (
    (0x28, 0, 0, 12),  # load the Ethernet type
    (0x15, 0, 3, lldp.ETHER_TYPE),
    (0x20, 0, 0, 0xFFFFF004),  # load the packet's direction
    (0x15, 0, 1, socket.PACKET_OUTGOING),
    (0x06, 0, 0, lldp.MAX_FRAME_BYTES),  # pass
    (0x06, 0, 0, 0),  # drop
)


class Port:
    """One interface on which a switch of ISN's has been heard."""

    def __init__(self, interface: Interface, listener: socket.socket, now: float) -> None:
        """`listener` is the agent's socket for incoming frames. May raise OSError."""
        self._listener = listener
        self._tap: socket.socket | None = None
        self._heard_other_until = 0.0
        self._has_spoken = False
        self._listen_until = now
        if self._others_listen(interface) or _NETWORKD in _programs():
            self._listen_until += LISTEN_SECONDS

    def objection(self, interface: Interface, now: float) -> str | None:
        """Return why the agent must not speak now, if it must not. May raise OSError."""
        if interface.kind not in _PORT_KINDS or _is_virtual_function(interface):
            return "it shares its cable with another interface"
        if dcbx_mode(interface.name) & _DCBX_MODES:
            return "its driver says that the host or the firmware may negotiate DCBX"
        self._tap = self._tap or _open_tap(interface.name)
        with suppress(OSError):  # no more frames
            for _ in range(_FRAMES_AT_ONCE):
                until = now + silence_after(self._tap.recv(lldp.MAX_FRAME_BYTES))
                self._heard_other_until = max(self._heard_other_until, until)
        if now < self._heard_other_until:
            return "another program speaks LLDP on it"
        if self._has_spoken:
            return None  # a daemon that starts later speaks at once, and is heard
        if self._others_listen(interface) and (daemons := _DAEMONS & _programs()):
            return f"{min(daemons)} has it open"
        if now < self._listen_until:
            return "listening for other speakers first"
        return None

    def send(self, frame: bytes) -> None:
        """A socket does not hear its own frames, so all that the tap hears is another's."""
        if self._tap:
            self._has_spoken = True
            with suppress(OSError):  # it is down, or its queue is full
                self._tap.send(frame)

    def close(self) -> None:
        if self._tap:
            self._tap.close()

    def _others_listen(self, interface: Interface) -> bool:
        """Tell whether another program has a packet socket that gets this port's LLDP."""
        ours = {os.fstat(sock.fileno()).st_ino for sock in (self._listener, self._tap) if sock}
        for line in Path("/proc/net/packet").read_text().splitlines()[1:]:
            _, _, _, protocol, number, *_, inode = line.split()
            gets_lldp = int(protocol, 16) in (_ALL_PROTOCOLS, lldp.ETHER_TYPE)
            if gets_lldp and int(number) in (0, interface.number) and int(inode) not in ours:
                return True
        return False


def silence_after(frame: bytes) -> float:
    """Return for how many seconds another's frame keeps the agent silent."""
    advert = lldp.decode(frame)
    return max(advert.ttl if advert else 0, _MIN_SILENCE_SECONDS)


def dcbx_mode(name: str) -> int:
    """Return what `dcb dcbx show` does, or 0 if the driver or the kernel has no DCB."""
    request = pack("=xB2x", _DCB_GET_DCBX)
    request += netlink.pack_attribute(_DCB_NAME, os.fsencode(name) + b"\0")
    try:
        answer = netlink.ask(_RTM_GETDCB, request)
    except OSError as error:
        if error.errno == errno.EOPNOTSUPP:
            return 0
        raise
    at = netlink.attribute(answer, 20, len(answer), _DCB_MODE)
    return answer[at] if at else 0


def _open_tap(name: str) -> socket.socket:
    """Only a socket for all protocols hears what other programs send."""
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK, 0)
    program = array("B", b"".join(pack("HBBI", *step) for step in _OUTGOING_LLDP))
    try:
        where = pack("HP", len(_OUTGOING_LLDP), program.buffer_info()[0])
        tap.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, where)
        tap.bind((name, _ALL_PROTOCOLS))
    except OSError:
        tap.close()
        raise
    return tap


def _is_virtual_function(interface: Interface) -> bool:
    return Path("/sys/class/net", interface.name, "device/physfn").exists()


def _programs() -> set[str]:
    """Return the names of those LLDP programs that run in this network namespace."""
    found = set()
    ours = os.stat("/proc/self/net/dev").st_ino  # unlike ns/net, any user may compare these
    for pid in processes.all_pids():
        name = processes.read(pid, "comm").strip()
        with suppress(OSError):
            if name in (*_DAEMONS, _NETWORKD) and os.stat(f"/proc/{pid}/net/dev").st_ino == ours:
                found.add(name)
    return found
