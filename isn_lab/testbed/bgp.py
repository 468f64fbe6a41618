"""Routers as a training fabric has them: FRR's unnumbered eBGP, and a /31 for each NIC."""

import json
import os
import shutil
import time
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from typing import Any

from isn_controller.errors import UnavailableError
from isn_controller.routing.forwarding import Forwarding
from isn_controller.topology.addressing import other_end
from isn_controller.topology.fabric import Fabric
from isn_lab.choices import Hashing
from isn_lab.testbed import monitoring
from isn_lab.testbed.linux import inside, run, set_network_settings, spawn_as
from isn_lab.testbed.requirements import require_packages
from isn_lab.testbed.routers import Routers
from isn_lab.testbed.sandbox import RUN_DIR

_ZEBRA = "/usr/lib/frr/zebra"
_BGPD = "/usr/lib/frr/bgpd"
_FIRST_AS_NUMBER = 4_200_000_000
#: Sessions run over IPv6's link-local addresses, which can then be used at once.
_IPV6_SETTINGS = {"ipv6/conf/all/forwarding": 1, "ipv6/conf/default/accept_dad": 0}
_CONVERGING_SECONDS = 90


class BgpRouters(Routers):
    def __init__(self, net: Any, fabric: Fabric, hashing: Hashing) -> None:
        require_packages({"frr": (_ZEBRA, _BGPD), "snmpd": ("snmpd",), "lldpd": ("lldpd",)})
        if not Path("/proc/sys/net/ipv6").exists():
            raise UnavailableError("unnumbered BGP needs IPv6, which this kernel has turned off")
        super().__init__(net, fabric, hashing)
        self._nic_of = {int(link) ^ 1: nic for nic, link in enumerate(fabric.graph.nic_link)}
        self._management: dict[str, str] = {}
        for pid in self.pids.values():
            set_network_settings(pid, _IPV6_SETTINGS)

    def environment(self, switch: str) -> dict[str, str]:
        return {
            "ISN_SNMP": str(monitoring.CREDENTIALS_FILE),
            "ISN_LAB_ROUTERS": ",".join(self._management[name] for name in self.pids),
            "ISN_LAB_FRR": str(self._folder(switch)),
        }

    def start_daemons(self, host_pids: dict[str, int], management: dict[str, str]) -> None:
        """Start BGP, SNMP and LLDP, and wait for the routes. `management` is by host and router."""
        self._management = management
        secrets = monitoring.write_credentials()
        for name, pid in self.pids.items():
            folder = self._folder(name)
            folder.mkdir()
            shutil.chown(folder, "frr", "frr")
            (folder / "zebra.conf").write_text(f"log file {folder}/zebra.log\n")
            (folder / "bgpd.conf").write_text(self._bgp_configuration(name))
            spawn_as(pid, name, _frr(_ZEBRA, folder), folder / "zebra.out")
            rates = {
                self._fabric.ports[link].name: self._fabric.topology.links[link // 2].rate_bps
                for link in self._links_of(name)
            }
            monitoring.start_in_router(pid, name, management[name], rates, secrets, folder)
        for name, pid in host_pids.items():
            monitoring.start_in_host(pid, name, management[name])
        for name, pid in self.pids.items():
            folder = self._folder(name)
            self._wait(lambda folder=folder: (folder / "zebra.api").exists(), name)
            spawn_as(pid, name, _frr(_BGPD, folder), folder / "bgpd.out")
        forwarding = Forwarding(self._fabric)
        for name in self.pids:
            self._wait(lambda name=name: self._has_routes(name, forwarding), name)

    def _folder(self, name: str) -> Path:
        return RUN_DIR / f"router-{self._fabric.switch_index[name]}"

    def _configure(self, router: int, lines: list[str], settings: dict[str, int]) -> None:
        fabric = self._fabric
        for link in self._links_of(fabric.topology.switches[router].name):
            if link in self._nic_of:
                address = other_end(fabric.addresses[self._nic_of[link]])
                lines.append(f"address add {address}/31 dev {fabric.ports[link].name}")

    def _bgp_configuration(self, name: str) -> str:
        fabric = self._fabric
        index = fabric.switch_index[name]
        address = fabric.topology.switches[index].ip or "169.254.0.1"
        # The spines of a pod share a number, and so do the cores. No route then climbs twice.
        tier = int(fabric.graph.tier[index])
        number = index if tier < 2 else 1000 * tier + int(fabric.graph.pod[tier, index])
        lines = [
            "frr defaults datacenter",
            f"log file {self._folder(name)}/bgpd.log",
            f"router bgp {_FIRST_AS_NUMBER + number}",
            f" bgp router-id {address}",
            " no bgp ebgp-requires-policy",
            " bgp bestpath as-path multipath-relax",
            " neighbor fabric peer-group",
            " neighbor fabric remote-as external",
            " neighbor fabric timers connect 1",
        ]
        networks = [f"{address}/32"]
        for link in self._links_of(name):
            if link in self._nic_of:
                networks.append(str(IPv4Network((fabric.addresses[self._nic_of[link]], 31), False)))
            else:
                lines.append(f" neighbor {fabric.ports[link].name} interface peer-group fabric")
        lines += [" address-family ipv4 unicast", "  maximum-paths 64"]
        lines += [f"  network {network}" for network in networks]
        return "\n".join(lines) + "\n"

    def _has_routes(self, name: str, forwarding: Forwarding) -> bool:
        """Tell whether it sends to every NIC by all the links that it can."""
        fabric = self._fabric
        devices = {}
        for route in json.loads(run(inside(self.pids[name], ["ip", "-json", "route"]))):
            devices[route["dst"]] = {hop.get("dev") for hop in route.get("nexthops", [route])}
        router = fabric.switch_index[name]
        is_leaf = fabric.graph.tier[router] == 1
        for nic, address in enumerate(fabric.addresses):
            links = forwarding.next_links(router, nic)
            found = devices.get(f"{IPv4Address(int(IPv4Address(address)) & ~1)}/31", set())
            # A router that only a detour leads from is sent nothing for that NIC.
            if (is_leaf or found) and not {fabric.ports[link].name for link in links} <= found:
                return False
        return True

    def _wait(self, condition: Any, name: str) -> None:
        deadline = time.monotonic() + _CONVERGING_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                logs = [*self._folder(name).glob("*.out"), *self._folder(name).glob("*.log")]
                said = "".join(file.read_text(errors="replace")[-1000:] for file in logs)
                raise UnavailableError(f"BGP did not bring {name} its routes:\n{said}")
            time.sleep(0.1)


def _frr(program: str, folder: Path) -> list[str]:
    name = os.path.basename(program)
    files = ["-f", f"{folder}/{name}.conf", "-i", f"{folder}/{name}.pid"]
    sockets = ["-z", f"{folder}/zebra.api", "--vty_socket", str(folder), "--vty_port", "0"]
    return [program, *files, *sockets]
