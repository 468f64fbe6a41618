"""`isn topology discover --routers`."""

import asyncio
import time
from ipaddress import IPv4Network
from pathlib import Path

from isn.v1.cabling_pb2 import HostReport
from isn_common.descriptors import allow_more_descriptors
from isn_common.tls import Credentials
from isn_controller.addresses import Address
from isn_controller.errors import InputError, UnavailableError, counted, some
from isn_controller.southbound.snmp.credentials import read_snmp_credentials
from isn_controller.southbound.snmp.survey import SurveyedRouter, survey
from isn_controller.topology.schema import management_address
from isn_tools.cli.terminal import err
from isn_tools.client import Client
from isn_tools.importers.roll_call import RollCall
from isn_tools.importers.routers import RoutedFabric

#: Agents try again each second.
_LEAST_SECONDS = 2.0


def read_routers(
    addresses: list[str], allowed: list[str], snmp: Path | None
) -> tuple[list[SurveyedRouter], list[str]]:
    """Each of `addresses` and `allowed` may be a list. Return the routers, and notes."""
    if not snmp:
        raise InputError("--routers needs --snmp FILE, with the routers' community or user")
    credentials = read_snmp_credentials(snmp)
    given = list(map(management_address, _words(addresses)))
    if not given:
        raise InputError("--routers is empty; give the routers' management addresses")
    try:
        networks = [IPv4Network(word, strict=False) for word in _words(allowed)]
    except ValueError:
        raise InputError("--allow takes networks like 10.9.0.0/24") from None
    allow_more_descriptors()
    err.print(f"reading {counted(len(given), 'router')}", soft_wrap=True)
    routers, failures = asyncio.run(survey(given, networks, credentials))
    by_cause: dict[str, list[str]] = {}
    for address, cause in failures.items():
        by_cause.setdefault(cause, []).append(address)
    notes = [f"{some(sorted(found), 12)} {cause}" for cause, found in by_cause.items()]
    if not routers:
        raise UnavailableError("\n".join(["no router could be read", *notes]))
    if deaf := [each.identity.name or each.address for each in routers if not each.tables.adverts]:
        notes.append(f"these show no LLDP neighbours by SNMP; check LLDP-MIB there: {some(deaf)}")
    return routers, notes


def ask_controller(controller: str, tls: str | None) -> tuple[list[HostReport], list[str]]:
    try:
        return list(Client(controller, tls).call("ListHosts").hosts), []
    except UnavailableError:
        note = (
            f"no controller answers at {controller}, so no host's agent was heard; "
            "to hear them with no controller, give --listen"
        )
        return [], [note]


def hear_agents(
    routers: list[SurveyedRouter], address: Address, tls: Credentials | None, seconds: float
) -> list[HostReport]:
    """Listen until an agent has answered for each port that leads to a host."""

    async def listen() -> list[HostReport]:
        began = time.monotonic()
        async with RollCall(address, tls) as roll_call:
            await asyncio.sleep(min(_LEAST_SECONDS, seconds))
            hosts = roll_call.hosts.values()
            while time.monotonic() < began + seconds and (
                not hosts or RoutedFabric(routers, hosts).unclaimed
            ):
                await asyncio.sleep(1)
            return list(hosts)

    err.print(f"listening for agents on {address}, for up to {seconds:g} s", soft_wrap=True)
    hosts = asyncio.run(listen())
    err.print(f"heard {counted(len(hosts), 'agent')}")
    return hosts


def _words(texts: list[str]) -> list[str]:
    return [word for text in texts for word in text.replace(",", " ").replace(";", " ").split()]
