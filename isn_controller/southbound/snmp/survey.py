"""Reading routers once, with no topology: those that are given, and their neighbours if allowed."""

import asyncio
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network
from typing import NamedTuple

from isn_common import lldp
from isn_controller.errors import InputError
from isn_controller.southbound.snmp.client import RouterError, SnmpClient
from isn_controller.southbound.snmp.credentials import SnmpCredentials
from isn_controller.southbound.snmp.tables import Identity, Tables, read_identity, read_tables

MOST_ROUTERS = 8192
_AT_ONCE = 64


class SurveyedRouter(NamedTuple):
    #: As it was given; and the IP address that stands for.
    address: str
    ip: str
    identity: Identity
    tables: Tables


async def survey(
    addresses: Sequence[str], allowed: Sequence[IPv4Network], credentials: SnmpCredentials
) -> tuple[list[SurveyedRouter], dict[str, str]]:
    """Return the routers that answered, and by address why each other one did not."""
    slots = asyncio.Semaphore(_AT_ONCE)
    routers: dict[str, SurveyedRouter] = {}
    failures: dict[str, str] = {}

    async def read(address: str) -> SurveyedRouter | None:
        client = SnmpClient(address, credentials)
        async with slots:
            try:
                identity = await read_identity(client)
                return SurveyedRouter(address, client.ip, identity, await read_tables(client))
            except RouterError as error:
                failures[address] = str(error)
                return None
            finally:
                client.close()

    asked: set[str] = set()
    due = list(dict.fromkeys(addresses))
    while due:
        asked.update(due)
        if len(asked) > MOST_ROUTERS:
            raise InputError(f"there are more than {MOST_ROUTERS:,} routers, which is the limit")
        found = list(filter(None, await asyncio.gather(*map(read, due))))
        for router in found:  # it may have several addresses
            routers.setdefault(router.identity.chassis or router.address, router)
        asked.update(router.ip for router in found)
        heard = (each for router in found for own in router.tables.adverts.values() for each in own)
        strangers = {advert.chassis: advert for advert in heard if advert.chassis not in routers}
        offered = (_allowed_address(advert, allowed) for advert in strangers.values())
        due = [address for address in dict.fromkeys(offered) if address and address not in asked]
    return list(routers.values()), failures


def _allowed_address(advert: lldp.Advert, allowed: Sequence[IPv4Network]) -> str:
    """Anything on a cable can name any address, and a request may carry the community."""
    if advert.capabilities & (lldp.BRIDGE | lldp.ROUTER):
        for address in advert.addresses:
            if any(IPv4Address(address) in network for network in allowed):
                return address
    return ""
