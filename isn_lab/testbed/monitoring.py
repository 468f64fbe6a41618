"""The snmpd and lldpd of the BGP lab, by which ISN reads its routers."""

import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from isn_lab.testbed.adapt import MANAGEMENT_NIC
from isn_lab.testbed.linux import spawn_as
from isn_lab.testbed.sandbox import RUN_DIR

#: For SNMPv3, which the lab's controller speaks; and for v2c.
CREDENTIALS_FILE = RUN_DIR / "snmp.yaml"
COMMUNITY_FILE = RUN_DIR / "snmp-v2c.yaml"
_ETHERNET = 6
_LLDP_SECONDS = 2


class Secrets(NamedTuple):
    community: str
    auth_password: str
    privacy_password: str


def write_credentials() -> Secrets:
    made = Secrets(*(secrets.token_hex(12) for _ in Secrets._fields))
    passwords = f"auth_password: {made.auth_password}\nprivacy_password: {made.privacy_password}\n"
    _write_private(CREDENTIALS_FILE, f"user: isn\nauth: SHA-256\nprivacy: AES\n{passwords}")
    _write_private(COMMUNITY_FILE, f"community: {made.community}\n")
    return made


def start_in_router(
    pid: int, name: str, address: str, rates_bps: Mapping[str, float], made: Secrets, folder: Path
) -> None:
    """`rates_bps` are by port. A veth would claim 10 Gbit/s."""
    lines = [
        f"agentaddress udp:{address}:161",
        f"rocommunity {made.community}",
        f"createUser isn SHA-256 {made.auth_password} AES {made.privacy_password}",
        "rouser isn priv",
        "master agentx",
        f"agentXSocket {folder}/agentx",
        "agentXPerms 0666 0755",
        *(f"interface {port} {_ETHERNET} {round(bps)}" for port, bps in rates_bps.items()),
    ]
    _write_private(folder / "snmpd.conf", "\n".join(lines) + "\n")
    variables = ["env", "MIBS=", f"SNMP_PERSISTENT_DIR={folder}/snmp"]
    snmpd = ["snmpd", "-f", "-LE", "4", "-C", "-c", f"{folder}/snmpd.conf", "-I", "-smux"]
    spawn_as(pid, name, [*variables, *snmpd], folder / "snmpd.out")
    # lldpd would try the socket again only after 15 s.
    waiting = ["sh", "-c", 'until [ -S "$0" ]; do sleep 0.1; done; exec "$@"', f"{folder}/agentx"]
    lldpd = [*_lldpd(folder, address, "ifname"), "-x", "-X", f"{folder}/agentx"]
    spawn_as(pid, name, [*waiting, *variables, *lldpd], folder / "lldpd.out")


def start_in_host(pid: int, name: str, address: str) -> None:
    """It names its ports by their MAC addresses, as lldpd does unless told otherwise."""
    folder = RUN_DIR / f"host-{pid}"
    folder.mkdir()
    spawn_as(pid, name, _lldpd(folder, address, "macaddress"), folder / "lldpd.out")


def _lldpd(folder: Path, address: str, port_id: str) -> list[str]:
    (folder / "lldpd.conf").write_text(
        f"configure lldp tx-interval {_LLDP_SECONDS}\nconfigure lldp portidsubtype {port_id}\n"
    )
    files = ["-u", f"{folder}/lldpd.socket", "-O", f"{folder}/lldpd.conf"]
    return ["lldpd", "-d", *files, "-m", address, "-I", f"*,!{MANAGEMENT_NIC},!isn-tap*"]


def _write_private(file: Path, text: str) -> None:
    file.touch(0o600)
    file.write_text(text)
