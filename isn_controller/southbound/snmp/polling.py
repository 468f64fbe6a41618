"""Reading the routers, each at its own moment, so that a slow one holds up no other.

Many routers answer from a copy of their counters, which they refresh every few seconds. A rate from
two such readings can be wrong by a third. So while traffic flows, the busiest counters are watched
until one moves, and all are read then. The time between two refreshes says when to look next.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

import numpy as np

from isn_common.rate_limit import RateLimit
from isn_controller.southbound.snmp import mib
from isn_controller.southbound.snmp.client import (
    COUNTS_A_REQUEST,
    STATES_A_REQUEST,
    VALUES_A_REQUEST,
    RouterError,
    SnmpClient,
)
from isn_controller.southbound.snmp.counters import Octets, Reading, increase
from isn_controller.southbound.snmp.credentials import SnmpCredentials
from isn_controller.southbound.snmp.driver import Router, SnmpDriver
from isn_controller.southbound.snmp.tables import number, read_tables

log = logging.getLogger(__name__)

#: In rounds: the tables are read so often, or so often if the router says when LLDP has news.
_TABLE_ROUNDS = 6
_QUIET_TABLE_ROUNDS = 60
_ERROR_ROUNDS = 3
_ERROR_COLUMNS = mib.IF_OUT_ERRORS, mib.IF_IN_ERRORS, mib.IF_OUT_DISCARDS, mib.IF_IN_DISCARDS
#: A 32-bit counter of errors that falls has wrapped only if it then rose by no more than this.
_MOST_ERRORS = 1 << 24
#: A counter is watched at steps of this part of the interval, for this long at most. Watching
#: starts so many steps before a refresh is expected.
_STEP_SHARE = 0.0125
_WATCH_SECONDS = 12.0
_LEAD_STEPS = 3
#: Of all routers together, beyond each one's first few.
_WATCHES_PER_SECOND = 200


class Poller:
    def __init__(self, credentials: SnmpCredentials, wake: Callable[[], None]) -> None:
        self._credentials = credentials
        self._wake = wake
        self._driver: SnmpDriver | None = None
        self._tasks: list[asyncio.Task[None]] = []

    def serve(self, driver: SnmpDriver | None) -> None:
        """Read this driver's routers from now on. A standby reads none."""
        if driver is self._driver:
            return
        self._driver = driver
        for task in self._tasks:
            task.cancel()
        self._tasks = []
        if not driver:
            return
        watches = RateLimit(_WATCHES_PER_SECOND, _WATCHES_PER_SECOND)
        spread_seconds = min(driver.interval_seconds, 0.02 * len(driver.routers))
        for place, router in enumerate(driver.routers.values()):
            client = SnmpClient(router.address, self._credentials)
            session = _Session(driver, router, client, watches, self._wake)
            delay = spread_seconds * place / len(driver.routers)
            self._tasks.append(asyncio.create_task(session.run(delay)))


def _oids(column: str, indices: Iterable[int]) -> list[str]:
    return [f"{column}.{index}" for index in indices]


class _Session:
    def __init__(
        self,
        driver: SnmpDriver,
        router: Router,
        client: SnmpClient,
        watches: RateLimit,
        wake: Callable[[], None],
    ) -> None:
        self._driver = driver
        self._router = router
        self._client = client
        self._watches = watches
        self._wake = wake
        self._now = asyncio.get_running_loop().time
        self._interval = driver.interval_seconds
        self._step = _STEP_SHARE * self._interval
        self._counting: asyncio.Task[None] | None = None

    async def run(self, delay: float) -> None:
        await asyncio.sleep(delay)
        while True:
            try:
                await self._follow_ports()
            except RouterError as error:
                self._driver.lose(self._router, str(error), self._now())
            except Exception:
                log.exception("cannot read %s", self._router.name)
                self._driver.lose(
                    self._router, "gave an SNMP answer that ISN failed on", self._now()
                )
            finally:
                self._stop_counting()
                self._client.close()
            self._driver.cabling.update(self._now())
            await asyncio.sleep(self._interval)

    def _stop_counting(self) -> None:
        if task := self._counting:
            task.cancel()
            task.add_done_callback(lambda _: task.cancelled() or task.exception())
        self._counting = None

    async def _follow_ports(self) -> None:
        driver = self._driver
        router = self._router
        rounds_left = 0
        up_time = 0
        lldp_changed_at = None
        while True:
            began = self._now()
            if self._counting and self._counting.done():
                self._counting.result()
            if is_fresh := rounds_left <= 0:
                (lldp_changed_at,) = await self._client.get([mib.LLDP_LAST_CHANGE])
                if driver.take_tables(router, await read_tables(self._client), self._now()):
                    self._stop_counting()
                is_whole = (
                    lldp_changed_at is not None
                    and not router.missing_ports
                    and all(port.neighbours for port in router.seen.values() if port.up)
                )
                rounds_left = _QUIET_TABLE_ROUNDS if is_whole else _TABLE_ROUNDS
            oids = [
                mib.SYS_UP_TIME,
                mib.LLDP_LAST_CHANGE,
                *_oids(mib.IF_OPER_STATUS, router.indices),
            ]
            ticks, changed_at, *states = await self._client.get(oids, STATES_A_REQUEST)
            has_restarted = number(ticks) < up_time
            up_time = number(ticks)
            if has_restarted or (None in states and not is_fresh and None not in router.states):
                self._stop_counting()  # its ports may have other numbers now
                rounds_left = 0
                continue
            if driver.take_states(router, states, self._now()):
                self._wake()
                rounds_left = rounds_left if is_fresh else 0
            driver.cabling.update(self._now())
            if router.indices and not self._counting:
                self._counting = asyncio.create_task(self._follow_counters())
            rounds_left = rounds_left - 1 if changed_at == lldp_changed_at else 0
            await asyncio.sleep(max(began + self._interval - self._now(), self._interval / 4))

    async def _follow_counters(self) -> None:
        router = self._router
        both = [router.indices[at] for at in router.counts_both]
        oids = _oids(mib.IF_HC_OUT_OCTETS, router.indices) + _oids(mib.IF_HC_IN_OCTETS, both)
        octets = Octets(self._driver.rates_bps[router.counted_links])
        errors = None
        refreshed_at = None
        was_aimed = False
        for round_ in count():
            began = self._now()
            was_idle = not octets.busiest
            at = None if was_idle else await self._await_refresh([oids[i] for i in octets.busiest])
            waited = self._now() - began
            reading = await self._read(oids, VALUES_A_REQUEST, is_timed=was_idle or at is not None)
            is_cached = at is not None and waited > 1.5 * self._step
            if at is not None and is_cached:
                reading.at[:] = at
            router.has_counters = bool(reading.is_known.any())
            if (rates_bps := octets.rates_bps(reading)) is not None:
                self._driver.take_loads(router, rates_bps, self._now())
            if round_ % _ERROR_ROUNDS == 0:
                errors = await self._read_errors(errors)
            # The time between two refreshes is a multiple of the cache's, so it comes again.
            next_at = max(began, at or began) + self._interval
            has_missed = was_aimed and waited > 3 * _LEAD_STEPS * self._step
            was_aimed = bool(at and refreshed_at and (is_cached or was_aimed) and not has_missed)
            if at and refreshed_at and was_aimed:
                next_at = 2 * at - refreshed_at - _LEAD_STEPS * self._step
            refreshed_at = at
            if not was_idle or not octets.busiest:
                await asyncio.sleep(max(next_at - self._now(), self._interval / 4))

    async def _await_refresh(self, oids: list[str]) -> float | None:
        """Return when a counter moved, or None if they cannot be watched until one does."""
        first = await self._client.get(oids)
        began = looked_at = self._now()
        while looked_at < began + _WATCH_SECONDS:
            is_late = looked_at > began + 2 * _LEAD_STEPS * self._step
            if is_late and not self._watches.take(looked_at):
                return None
            await asyncio.sleep(self._step)
            if await self._client.get(oids) != first:
                return (looked_at + self._now()) / 2
            looked_at = self._now()
        return None

    async def _read(self, oids: list[str], at_once: int, is_timed: bool = True) -> Reading:
        values: list[Any] = []
        at = np.zeros(len(oids))
        for start in range(0, len(oids), at_once):
            values += await self._client.get(oids[start : start + at_once], at_once)
            at[start : len(values)] = self._now()
        return Reading.of(values, at, is_timed)

    async def _read_errors(self, last: Reading | None) -> Reading:
        indices = self._router.indices
        oids = [oid for column in _ERROR_COLUMNS for oid in _oids(column, indices)]
        new = await self._read(oids, COUNTS_A_REQUEST)
        if last:
            counts = increase(last, new, 32, _MOST_ERRORS).reshape(len(_ERROR_COLUMNS), -1)
            self._driver.take_errors(self._router, counts, new.at[0] - last.at[0], self._now())
        return new
