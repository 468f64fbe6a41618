"""What ISN needs of a host, and whether this one has it."""

import os
import socket
import ssl
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from isn_agent.linux.rdma_ports import RdmaPort, rdma_ports
from isn_agent.rdma import preload
from isn_agent.rdma.ports import family_of, why_not_steerable
from isn_common.checks import FAILS, LIMITED, UNUSED, WORKS, Check
from isn_common.tls import Credentials

_SOON_DAYS = 30
_HANDSHAKE_TURNS = 4


def host_checks(agent_socket: str, tls: str | None) -> Iterator[Check]:
    ports = rdma_ports()
    roce = [port for port in ports if port.is_ethernet]
    yield _agent(agent_socket)
    yield _shim(is_needed=bool(roce))
    if roce:
        yield _family(roce)
        yield _gids(roce)
    else:
        text = (
            "it has only InfiniBand, which ISN leaves alone" if ports else "it has no RDMA device"
        )
        yield Check("NIC family", UNUSED, text)
    yield _certificates(tls)


def _names(ports: list[RdmaPort]) -> str:
    return ", ".join(dict.fromkeys(port.device for port in ports))


def _agent(path: str) -> Check:
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(2)
        try:
            sock.connect(path)
        except OSError as error:
            step = "On a host that trains, start `isn-agent serve`, or run jobs by `isn-agent run`."
            return Check(
                "agent", LIMITED, f"none serves at {path}: {error.strerror or error}", step
            )
    return Check("agent", WORKS, f"it serves at {path}")


def _shim(is_needed: bool) -> Check:
    bad = FAILS if is_needed else UNUSED
    try:
        preloads = preload.added_to("")
    except preload.NoShimError as error:
        cause, _, cure = str(error).partition("; ")
        return Check("shim", bad, cause, f"{cure[:1].upper()}{cure[1:]}.")
    # The loader only warns of a library that it cannot preload.
    look = "import sys; assert sys.argv[1] in open('/proc/self/maps').read()"
    command = [sys.executable, "-I", "-c", look, os.path.realpath(preloads)]
    done = subprocess.run(command, env=os.environ | {"LD_PRELOAD": preloads}, capture_output=True)
    if done.returncode:
        said = done.stderr.decode(errors="replace").partition("\n")[0]
        return Check("shim", bad, f"it does not load: {said}", "Install ISN again on this host.")
    return Check("shim", WORKS, f"{preloads} loads")


def _family(ports: list[RdmaPort]) -> Check:
    if odd := [port for port in ports if why_not_steerable(port.driver)]:
        text = f"{_names(odd)}: {why_not_steerable(odd[0].driver)}"
        step = "On routers ISN cannot steer these. On OpenFlow switches it pins them."
        return Check("NIC family", FAILS if len(odd) == len(ports) else LIMITED, text, step)
    drivers = ", ".join(sorted({port.driver for port in ports}))
    if mute := [port for port in ports if not family_of(port.driver).max_pps]:
        text = f"{drivers} can be steered, but {_names(mute)} cannot tell a queue pair's rate"
        return Check("NIC family", LIMITED, text, "`isn explain` will say less about these.")
    return Check("NIC family", WORKS, f"{drivers} can be steered: {_names(ports)}")


def _gids(ports: list[RdmaPort]) -> Check:
    usable = {port.device: [gid.number for gid in port.gids if gid.address] for port in ports}
    lacking = [port for port in ports if not usable[port.device] or not port.is_up]
    ready = [port for port in ports if port not in lacking]
    chosen = os.environ.get("NCCL_IB_GID_INDEX", "").strip()
    if chosen.isdecimal() and (wrong := [p for p in ready if int(chosen) not in usable[p.device]]):
        text = f"NCCL_IB_GID_INDEX is {chosen}, which on {_names(wrong)} is not RoCEv2 over IPv4"
        return Check("GIDs", FAILS, text, f"Set it to {usable[wrong[0].device][0]}, or unset it.")
    if lacking:
        text = f"{_names(lacking)}: down, or with no RoCEv2 GID for an IPv4 address"
        step = "Bring each training NIC up, with an IPv4 address. ISN steers nothing over IPv6."
        return Check("GIDs", LIMITED if ready else FAILS, text, step)
    indices = ", ".join(map(str, sorted({numbers[0] for numbers in usable.values()})))
    return Check("GIDs", WORKS, f"RoCEv2 over IPv4 is at index {indices}")


def _certificates(folder: str | None) -> Check:
    if not folder:
        return Check("certificates", UNUSED, "no --tls or ISN_TLS is given")
    step = "Make a new one with deploy/make-certificate."
    try:
        certificate = _verified(Credentials.read(folder))
    except ssl.SSLCertVerificationError as error:
        text = f"{folder}/cert.pem is not valid by ca.pem: {error.verify_message}"
        return Check("certificates", FAILS, text, f"Check this host's clock. {step}")
    except (ValueError, ssl.SSLError) as error:
        return Check("certificates", FAILS, str(error), step)
    name = next((value for ((key, value), *_) in certificate["subject"] if key == "commonName"), "")
    days = (ssl.cert_time_to_seconds(certificate["notAfter"]) - time.time()) / 86_400
    text = f"{name} is valid for {days:,.0f} more days"
    return Check("certificates", *((LIMITED, text, step) if days < _SOON_DAYS else (WORKS, text)))


def _verified(credentials: Credentials) -> Any:
    """The controller's certificate may be for a server alone."""
    try:
        return _handshake(credentials, as_server=False)
    except ssl.SSLCertVerificationError as error:
        if "purpose" not in error.verify_message:
            raise
    return _handshake(credentials, as_server=True)


def _handshake(credentials: Credentials, as_server: bool) -> Any:
    """Return the certificate as a peer would take it, by showing it to itself."""
    shown = credentials.context(server=as_server)
    judge = credentials.context(server=not as_server)
    shown.check_hostname = judge.check_hostname = False
    shown.verify_mode = ssl.CERT_NONE
    there = ssl.MemoryBIO()
    back = ssl.MemoryBIO()
    ends = shown.wrap_bio(back, there, as_server), judge.wrap_bio(there, back, not as_server)
    for end in ends * _HANDSHAKE_TURNS:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return ends[1].getpeercert()
