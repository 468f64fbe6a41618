"""Making the packets from a NIC's address leave by that NIC.

Linux routes by destination alone, so with two NICs in one subnet everything leaves by the first.
Binding a socket to its device cures that. But such a socket also hears only that device, and Linux
resets its connection when a packet comes by another. So SynCCL binds only where the routes are
wrong, and where the peers' packets are sure to come by the same NIC.
"""

import errno
import fcntl
import secrets
import socket
import time
import warnings
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address
from pathlib import Path
from struct import pack, unpack_from

from isn_agent.linux.egress import device_towards, has_route
from isn_agent.linux.interfaces import local_addresses
from synccl.net.sockets import bind_to_device

_SIOCGIFFLAGS, _IFF_LOOPBACK, _IFF_NOARP = 0x8913, 0x8, 0x80
_ECHO_SECONDS = 0.2
#: A link that has just come up has no IPv6 address for this long.
_ADDRESS_SECONDS = 3.0


class Devices:
    """What one rank knows of its host's NICs."""

    def __init__(self) -> None:
        #: By own address: the device that its sockets can be bound to, where they need it.
        self.bound: dict[str, str] = {}
        #: By own address: the peers that the host's routes reach by another NIC.
        self._astray: dict[str, set[str]] = {}
        self._indices: dict[str, int] = {}
        with suppress(OSError):  # a sandbox may forbid netlink
            self._indices = local_addresses()

    def is_on_this_host(self, address: str) -> bool:
        """Tell whether one of this host's NICs has the address."""
        return address in self._indices and not IPv4Address(address).is_loopback

    def is_misrouted(self, address: str, peer: str) -> bool:
        """Tell whether a socket that is not bound to a device would leave by another NIC."""
        return peer in self._astray.get(address, ())

    def choose(self, address: str, peers: Iterable[str]) -> None:
        """Decide how an own address reaches these peers."""
        if not self.is_on_this_host(address):
            return
        index = self._indices[address]
        device = socket.if_indextoname(index)
        remote = set(peers) - self._indices.keys()
        astray = {peer for peer in remote if device_towards(address, peer) not in (index, None)}
        unrouted = [peer for peer in astray if not has_route(address, peer, index)]
        if not astray or (unrouted and _only_holds_addresses(device)):
            return
        self._astray[address] = astray
        if unrouted:
            self.give_up(address, f"it has no route to {min(unrouted)}; add one")
        elif obstacle := _obstacle(device, set(self._indices.values())):
            self.give_up(address, obstacle)
        else:
            self.bound[address] = device

    def give_up(self, address: str, reason: str) -> None:
        device = socket.if_indextoname(self._indices[address])
        self.bound.pop(address, None)
        warnings.warn(
            f"packets from {address} leave by another NIC than {device}, and unplanned: {reason}",
            stacklevel=1,
        )


def _only_holds_addresses(device: str) -> bool:
    """Tell whether it is `lo` or a dummy device, whose addresses are meant for any NIC."""
    with socket.socket() as sock:
        answer = fcntl.ioctl(sock, _SIOCGIFFLAGS, pack("16s24x", device.encode()))
    return bool(unpack_from("=H", answer, 16)[0] & (_IFF_LOOPBACK | _IFF_NOARP))


def _obstacle(device: str, indices: set[int]) -> str:
    """Return why a socket that is bound to this device would not work, and the cure."""
    try:
        with socket.socket() as sock:
            bind_to_device(sock, device)
        if _setting(device, "rp_filter") == 1:
            return "Linux drops the answers; set net.ipv4.conf.all.rp_filter=2"
        if _setting(device, "arp_filter"):
            return f"{device} does not answer ARP; set arp_filter=0 and arp_ignore=1"
        names = [socket.if_indextoname(index) for index in indices]
        careless = {name for name in names if not _keeps_arp_to_itself(name)} - {device, "lo"}
    except PermissionError:
        return "only root may bind to a device before Linux 5.7; add an `ip rule` for the address"
    except OSError as error:
        return f"its settings cannot be read ({error}); add an `ip rule` for the address"
    if careless and _may_share_a_segment(device, careless):
        return (
            "another NIC may answer ARP for it; "
            "set net.ipv4.conf.all.arp_ignore=1 and net.ipv4.conf.all.arp_announce=2"
        )
    return ""


def _setting(device: str, name: str) -> int:
    folder = Path("/proc/sys/net/ipv4/conf")
    return max(int((folder / each / name).read_text()) for each in ("all", device))


def _keeps_arp_to_itself(device: str) -> bool:
    """Tell whether a device never gives its own MAC address for another device's IP address."""
    return _setting(device, "arp_ignore") in (1, 2, 8) and _setting(device, "arp_announce") == 2


def _may_share_a_segment(device: str, others: set[str]) -> bool:
    """Multicast on the device's link, and see which of this host's devices hear it.

    This takes IPv6, because Linux drops an IPv4 packet that comes in from an own address.
    """
    mark = secrets.token_bytes(16)
    hearers = set()
    # The wait ends by a timeout. After any other error the device has not heard itself.
    with suppress(OSError), socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as sock:
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
        sock.bind(("::", 0))
        _multicast(sock, mark, device)
        deadline = time.monotonic() + _ECHO_SECONDS
        while True:
            sock.settimeout(max(deadline - time.monotonic(), 0))
            data, [(_, _, arrival)], _, _ = sock.recvmsg(len(mark), 64)
            if data == mark:
                hearers.add(socket.if_indextoname(unpack_from("=I", arrival, 16)[0]))
    return device not in hearers or bool(hearers & others)


def _multicast(sock: socket.socket, data: bytes, device: str) -> None:
    all_nodes = ("ff02::1", sock.getsockname()[1], 0, socket.if_nametoindex(device))
    deadline = time.monotonic() + _ADDRESS_SECONDS
    while True:
        try:
            sock.sendto(data, all_nodes)
            return
        except OSError as error:
            if error.errno != errno.EADDRNOTAVAIL or time.monotonic() > deadline:
                raise
        time.sleep(0.05)
