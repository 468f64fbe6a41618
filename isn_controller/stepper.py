"""When the controller takes a step, and what is sent after one."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from typing import Any

from isn_common.rate_limit import RateLimit
from isn_controller.api.agents import AgentService
from isn_controller.controller import Controller
from isn_controller.flows import burst
from isn_controller.southbound.openflow.polling import ROUND_SECONDS
from isn_controller.southbound.openflow.server import OpenFlowServer
from isn_controller.state.assembly import DaemonState
from isn_controller.state.checkpoint import checkpoint

log = logging.getLogger(__name__)

_TICK_SECONDS = ROUND_SECONDS
_PROBING_TICK_SECONDS = 0.01
_HEAD_START_SECONDS = 0.001
#: Steps that only follow flows' activity get this part of the time, and this much of it at once.
#: More reports then merge into each. None waits longer than the last of these.
_ACTIVITY_SHARE = 0.15
_ACTIVITY_BURST_MS = 50
_MOST_ACTIVITY_DELAY_SECONDS = 0.18
#: After a long step the loop has this long for all else, which takes it several turns.
_LONG_STEP_SECONDS = 0.005
_BREATH_SECONDS = 0.002
_MOST_JOBS_LOGGED = 20


class _Threads(Executor):
    """A thread for each piece of work. None of them holds up an exit."""

    def __init__(self, done: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._done = done

    def submit(self, function: Callable[..., Any], /, *_: Any, **__: Any) -> Future[Any]:
        future = Future[Any]()

        def work() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._done)

        future.set_running_or_notify_cancel()
        threading.Thread(target=work, daemon=True).start()
        return future


class Stepper:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()
        self.wake = self._woken.set
        self.threads = _Threads(self.wake)
        #: In milliseconds of stepping.
        self._activity = RateLimit(1000 * _ACTIVITY_SHARE, _ACTIVITY_BURST_MS)
        self._soon: asyncio.TimerHandle | None = None
        self._jobs: set[str] = set()
        self._releasing: set[asyncio.Task[None]] = set()

    def wake_soon(self) -> None:
        """Ask for a step that can wait, if steps have been many."""
        if self._soon or self._woken.is_set():
            return
        if delay := self._activity.delay(self._loop.time()):
            self._soon = self._loop.call_later(min(delay, _MOST_ACTIVITY_DELAY_SECONDS), self.wake)
        else:
            self.wake()

    async def run(
        self,
        state: DaemonState,
        switches: OpenFlowServer,
        agents: AgentService,
        timed: Callable[[float, bool], None] | None,
    ) -> None:
        loop, arrivals = self._loop, burst.Burst()
        began = loop.time()
        while True:
            await self._wait(state.leadership.controller)
            last, began = began, loop.time()
            if not (controller := state.leadership.controller):
                continue
            if began - last > 2 * _TICK_SECONDS:
                controller.prolong_leases(began - last)
            if repaired := controller.repair(began):
                switches.write(began)
                time.sleep(_HEAD_START_SECONDS)  # lets the sending threads have the interpreter
                await asyncio.sleep(_BREATH_SECONDS)
                if controller is not state.leadership.controller:
                    continue
            if arrivals.goes_on(0 if repaired else controller.agents.arrivals, began):
                await asyncio.sleep(burst.LOOK_SECONDS)
                self.wake()
                continue
            with state.leadership.stepping:
                changes = controller.step(began)
            switches.write(began)
            switches.poll(began)
            release = agents.take(controller, changes, checkpoint(state.store, controller, changes))
            if release:
                self._releasing.add(task := asyncio.create_task(_once_stored(state, release)))
                task.add_done_callback(self._releasing.discard)
            if changes.replanned:
                self._log_jobs(set(controller.table.jobs.codes))
            if controller.has_work:
                self.wake()
            spent = loop.time() - began
            if timed:
                timed(spent, changes.replanned)
            if not (changes.replanned or self._woken.is_set() or self._activity.delay(began)):
                self._activity.spend(1000 * spent)
            await asyncio.sleep(_BREATH_SECONDS if spent > _LONG_STEP_SECONDS else 0)

    async def _wait(self, controller: Controller | None) -> None:
        probing = controller and controller.is_hurried
        tick = self._loop.call_later(_PROBING_TICK_SECONDS if probing else _TICK_SECONDS, self.wake)
        await self._woken.wait()
        self._woken.clear()
        tick.cancel()
        if self._soon:
            self._soon.cancel()
            self._soon = None

    def _log_jobs(self, jobs: set[str]) -> None:
        began = sorted(jobs - self._jobs)
        ended = sorted(self._jobs - jobs)
        self._jobs = jobs
        if len(began) + len(ended) > _MOST_JOBS_LOGGED:
            log.info(
                "%d jobs have their first flows, and %d have none left", len(began), len(ended)
            )
            return
        for job in began:
            log.info("job %s has its first flows", job)
        for job in ended:
            log.info("job %s has no flows left", job)


async def _once_stored(state: DaemonState, release: Callable[[], None]) -> None:
    await state.store.flush()
    release()
