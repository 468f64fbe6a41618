"""One QEMU guest with all hosts' NICs. The fabric stays outside it.

    rxe3 ─ nic3 ═ tap ─ shaped veth ─ leaf
    (the guest)   (the host's Mininet namespace)

Soft-RoCE lives in a kernel's first network namespace, and a guest for each host would not fit two
cores. So the hosts share one network stack, where all their addresses are local. Routing rules put
ahead of the local table send their packets out to the fabric all the same.

The veth has the NIC's addresses too, so that an agent in the Mininet namespace can send the NIC's
probes. In the guest each takes 10 ms, and a queue pair would give up waiting for its port.
"""

import fcntl
import json
import os
import shlex
import socket
import struct
import sys

from isn_controller.topology.addressing import other_end
from isn_controller.topology.fabric import Fabric
from isn_lab.guest import filesystem, remote
from isn_lab.guest.arbiter import round_robin
from isn_lab.guest.commands import PORT
from isn_lab.guest.downloads import INITRAMFS, KERNEL
from isn_lab.testbed.adapt import MANAGEMENT_NIC
from isn_lab.testbed.linux import inside, run
from isn_lab.testbed.sandbox import RUN_DIR

#: In a Soft-RoCE device's table, 0 is the link-local address and 1 the IPv4 one.
GID_INDEX = 1
_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002
_QUEUE_PACKETS = 4000
#: The least that NumPy runs on. Wider vectors are slower to emulate.
_CPU = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+rdrand"
_MEMORY = "3G"
_SCRIPT, _SETUP = RUN_DIR / "guest.sh", RUN_DIR / "guest.json"
#: Most of these shorten the boot. `tsc=reliable` keeps the one clock that is quick to read.
_KERNEL_OPTIONS = (
    "console=ttyS0 loglevel=3 panic=-1 mitigations=off tsc=reliable no_timer_check nokaslr "
    f"acpi=noirq init_on_alloc=0 cryptomgr.notests net.ifnames=0 script={_SCRIPT}"
)


def interface(nic: int) -> str:
    return f"nic{nic}"


def rdma_device(nic: int) -> str:
    return f"rxe{nic}"


class Guest:
    def __init__(
        self, fabric: Fabric, address: str, mtu: int, congestion_control: str, has_gateways: bool
    ) -> None:
        """`address` is on the management network, which is a /24. A NIC's gateway is in its /31."""
        self._has_gateways = has_gateways
        self._fabric = fabric
        self._address = address
        self._mtu = mtu
        self._congestion_control = congestion_control
        self._nics = [nic for nic in range(len(fabric.nics)) if fabric.graph.nic_link[nic] >= 0]
        self._marks = {host: mark for mark, host in enumerate(fabric.host_nics, 1)}
        #: By the guest's name for the interface. QEMU inherits them.
        self.taps: dict[str, int] = {}

    def plug_in(self, host_pids: dict[str, int], management_bridge: str) -> None:
        """Join a tap to each NIC's cable, and one to the management network."""
        self._open_tap(MANAGEMENT_NIC, "guest")
        run(["ip", "link", "set", "guest", "master", management_bridge, "up"])
        for nic in self._nics:
            host, cable = self._fabric.nics[nic]
            tap = f"isn-tap{nic}"
            self._open_tap(interface(nic), tap)
            run(["ip", "link", "set", tap, "netns", str(host_pids[host])])
            lines = [
                f"link set dev {tap} mtu {self._mtu} txqueuelen {_QUEUE_PACKETS} up",
                f"link set dev {cable} txqueuelen {_QUEUE_PACKETS}",
                f"link set dev {cable} address {self._mac(interface(nic))}",
            ]
            run(inside(host_pids[host], ["ip", "-batch", "-"]), lines)
            lines = [*round_robin(cable, "1:1", self._mtu), *_splice(tap, cable)]
            run(inside(host_pids[host], ["tc", "-batch", "-"]), lines)

    def prepare_boot(self) -> list[str]:
        """Write what the guest reads as it starts, and return QEMU's command line."""
        setup = {
            "address": self._address,
            "marks": list(self._marks.values()),
            "ip": [*self._interfaces(), *self._routes()],
            "rdma": [
                f"link add {rdma_device(nic)} type rxe netdev {interface(nic)}"
                for nic in self._nics
            ],
        }
        _SETUP.write_text(json.dumps(setup))
        _SCRIPT.write_text(_boot_script())
        command = ["qemu-system-x86_64", "-accel", "tcg,thread=multi", "-cpu", _CPU]
        command += ["-smp", "2", "-m", _MEMORY, "-nodefaults", "-no-user-config", "-no-reboot"]
        command += ["-display", "none", "-serial", "stdio"]
        command += ["-kernel", str(KERNEL), "-initrd", str(INITRAMFS), "-append", _KERNEL_OPTIONS]
        for tag in ("root", "cached"):
            share = f"local,path=/,mount_tag={tag},security_model=none,multidevs=remap"
            command += ["-virtfs", share]
        for number, (name, tap) in enumerate(self.taps.items()):
            slot, function = divmod(number, 8)
            card = f"virtio-net-pci,netdev=n{number},mac={self._mac(name)},romfile="
            card += f",addr={slot + 8:x}.{function},multifunction=on,csum=off,rx_queue_size=1024"
            command += ["-netdev", f"tap,id=n{number},fd={tap}", "-device", card]
        return command

    def is_up(self) -> bool:
        with socket.socket() as probe:
            probe.settimeout(0.2)
            return probe.connect_ex((self._address, PORT)) == 0

    def entrance(self, host: str | None) -> list[str]:
        """Return a prefix that runs a command in a host, or in the guest as no host."""
        mark = self._marks[host] if host else 0
        return [sys.executable, "-m", remote.__name__, self._address, str(mark)]

    def environment(self, nic: int) -> dict[str, str]:
        return {
            "ISN_LAB_RDMA_DEVICE": rdma_device(nic),
            "ISN_LAB_GID_INDEX": str(GID_INDEX),
            "ISN_LAB_INTERFACE": interface(nic),
            "TMPDIR": filesystem.TEMPORARY,
            # Left to itself, NumPy's OpenBLAS picks instructions that the emulated CPU lacks.
            "OPENBLAS_CORETYPE": "Nehalem",
        }

    def _open_tap(self, guests_name: str, name: str) -> None:
        self.taps[guests_name] = tap = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_HEADER))

    def _mac(self, guests_name: str) -> str:
        return f"02:15:00:00:00:{list(self.taps).index(guests_name):02x}"

    def _interfaces(self) -> list[str]:
        lines = [f"link set eth{number} name {name}" for number, name in enumerate(self.taps)]
        lines += ["link set lo up", f"link set {MANAGEMENT_NIC} up"]
        lines.append(f"address add {self._address}/24 dev {MANAGEMENT_NIC}")
        for nic in self._nics:
            lines.append(f"link set {interface(nic)} mtu {self._mtu} up")
            lines.append(f"address add {self._fabric.addresses[nic]}/32 dev {interface(nic)}")
        return lines

    def _routes(self) -> list[str]:
        """Send a bound socket's packets by its own NIC, and others by their host's mark."""
        fabric = self._fabric
        lines = ["rule add preference 100 table local", "rule delete preference 0"]
        for host, mark in self._marks.items():
            lines.append(f"rule add preference 30 iif lo fwmark {mark} table {2000 + mark}")
            own = [nic for nic in fabric.host_nics[host] if nic in self._nics]
            peers = [
                (rail, fabric.addresses[nic])
                for other, nics in fabric.host_nics.items()
                if other != host
                for rail, nic in enumerate(nics)
            ]
            for rail, nic in enumerate(own):
                name, address, table = interface(nic), fabric.addresses[nic], 1000 + nic
                lines.append(f"rule add preference 10 iif lo from {address} table {table}")
                lines.append(f"rule add preference 20 iif lo oif {name} table {table}")
                for peer_rail, peer in peers:
                    route = f"route add {peer} dev {name} src {address}"
                    route += f" congctl {self._congestion_control}"
                    if self._has_gateways:
                        route += f" via {other_end(address)} onlink"
                    lines.append(f"{route} table {table}")
                    if peer_rail % len(own) == rail:
                        lines.append(f"{route} table {2000 + mark}")
        return lines


def _splice(tap: str, cable: str) -> list[str]:
    """Return `tc` lines to join them. LLDP stays outside; ARP and answers to probes go to both."""
    arriving = f"filter add dev {cable} ingress"
    everything = "u32 match u32 0 0"
    time_exceeded = "u32 match ip protocol 1 0xff match ip icmp_type 11 0xff"
    return [
        f"qdisc add dev {tap} ingress",
        f"qdisc add dev {cable} ingress",
        f"filter add dev {tap} ingress {everything} action mirred egress redirect dev {cable}",
        f"{arriving} prio 1 protocol arp {everything} action mirred egress mirror dev {tap}",
        f"{arriving} prio 2 protocol ip {time_exceeded} action mirred egress mirror dev {tap}",
        f"{arriving} prio 3 protocol ip {everything} action mirred egress redirect dev {tap}",
    ]


def _boot_script() -> str:
    lines = filesystem.prepare_root()
    for name in ("PATH", "PYTHONPATH"):
        lines.append(shlex.join(["export", f"{name}={os.environ.get(name, '')}"]))
    init = shlex.join([sys.executable, "-m", "isn_lab.guest.init"])
    lines.append(f"exec /busybox switch_root /root {init} < /host{_SETUP}")
    return "\n".join(lines) + "\n"
