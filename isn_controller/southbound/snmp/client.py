"""Asking one router, one request at a time."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar
from urllib.parse import urlsplit

from gufo.snmp import SnmpAuthError, SnmpError

from isn_controller.southbound.snmp.credentials import SnmpCredentials
from isn_controller.southbound.snmp.session import Session

SNMP_PORT = 161
TIMEOUT_SECONDS = 3.0
_TRIES = 2
#: So many values fill an answer that needs no fragments: 64-bit counters, 32-bit ones, and ports'
#: states. Rows of a table may hold long text.
VALUES_A_REQUEST = 44
COUNTS_A_REQUEST = 52
STATES_A_REQUEST = 65
_ROWS_A_REQUEST = 24
MOST_ROWS = 65_536

_Result = TypeVar("_Result")


class RouterError(Exception):
    """Its text follows the router's name."""


class SnmpClient:
    def __init__(self, address: str, credentials: SnmpCredentials) -> None:
        #: The address that it was last asked at.
        self.ip = ""
        self._address = urlsplit(f"//{address}")
        self._credentials = credentials
        self._session: Session | None = None
        self._lock = asyncio.Lock()

    async def get(self, oids: Sequence[str], at_once: int = VALUES_A_REQUEST) -> list[Any]:
        """Return the values, with None for each that the router does not have."""
        values: list[Any] = []
        for start in range(0, len(oids), at_once):
            part = oids[start : start + at_once]
            found = await self._ask(lambda session, part=part: session.get_many(part))
            values += map(found.get, part)
        return values

    async def walk(self, column: str) -> dict[tuple[int, ...], Any]:
        """Return a table's column, by its rows' indices."""

        async def read(session: Session) -> dict[tuple[int, ...], Any]:
            rows: dict[tuple[int, ...], Any] = {}
            async for oid, value in session.getbulk(column, _ROWS_A_REQUEST):
                index = tuple(map(int, oid[len(column) + 1 :].split(".")))
                if index in rows or len(rows) == MOST_ROWS:
                    raise RouterError(f"has a table that loops, or has over {MOST_ROWS:,} rows")
                rows[index] = value
            return rows

        return await self._ask(read)

    def close(self) -> None:
        """A later request opens it again."""
        if self._session:
            self._session.stop_reading()
        self._session = None

    async def _ask(self, question: Callable[..., Awaitable[_Result]]) -> _Result:
        """Each try has a new session, since a router that has restarted has a new clock."""
        async with self._lock:
            cause = ""
            for _ in range(_TRIES):
                try:
                    return await question(self._session or await self._open())
                except TimeoutError:
                    cause = "does not answer SNMP; a wrong community or password looks the same"
                except SnmpAuthError:
                    cause = "refuses the SNMP user or its passwords"
                except (SnmpError, ValueError):
                    cause = "gave an SNMP answer that cannot be read"
                except OSError as error:
                    cause = f"cannot be reached by SNMP: {error.strerror or error}"
                self.close()
            raise RouterError(cause)

    async def _open(self) -> Session:
        port = self._address.port or SNMP_PORT
        found = await asyncio.get_running_loop().getaddrinfo(
            self._address.hostname, port, type=socket.SOCK_DGRAM
        )
        self.ip = str(found[0][4][0])
        self._session = session = Session(
            self.ip,
            port,
            community=self._credentials.community,
            user=self._credentials.user,
            timeout=TIMEOUT_SECONDS,
        )
        try:
            await session.refresh()
        except asyncio.CancelledError:
            self.close()
            raise
        return session
