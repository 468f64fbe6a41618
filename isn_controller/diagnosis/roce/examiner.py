"""Who asks for a job's explanation, and when: an operator, or the job itself by falling silent.

A job that runs under `isn-agent run` takes its agents with it when it dies, and then nobody can
send probes. So a job that stops sending is examined at once, and what is found is kept.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from isn.v1.diagnosis_pb2 import Concern, ExplainResponse
from isn_controller.controller import Controller
from isn_controller.defaults import DEFAULT_EXPLAIN_SECONDS
from isn_controller.diagnosis.messages import duration
from isn_controller.diagnosis.reading import read_flows
from isn_controller.diagnosis.roce.explain import Unprobed, explain
from isn_controller.diagnosis.roce.faults import Fault
from isn_controller.diagnosis.roce.job import Job
from isn_controller.diagnosis.roce.pairs import Pairs
from isn_controller.diagnosis.roce.status import NEWS_SECONDS
from isn_controller.diagnosis.roce.survey import Survey
from isn_controller.flows.ended import KEPT_SECONDS

log = logging.getLogger(__name__)

_LOOK_SECONDS = 2.0
#: Looking at jobs that have fallen silent takes no more than this part of the time.
_SHARE = 0.1
#: An operator waits no longer for another's probes.
_PATIENCE_SECONDS = 25.0
#: What probes found under a running job is shown for so long to those who send none.
_PROBED_SECONDS = 60.0
_MOST_JOBS = 256


class _Finding(NamedTuple):
    at: float
    faults: list[Fault]
    text: str = ""


class Memory(NamedTuple):
    """What probes have found, by job, oldest first: when it had stalled, and most lately."""

    stalled: dict[str, _Finding]
    probed: dict[str, _Finding]

    def earlier(self, job: Job) -> list[Fault]:
        found = self.stalled.get(job.name)
        is_valid = found and found.at > max(job.began_at, job.pairs.now - KEPT_SECONDS)
        return found.faults if found and is_valid else []

    def explain(self, pairs: Pairs, name: str) -> ExplainResponse | None:
        """As `Examiner.explain`, but it sends no probe, and may run in any thread."""
        if name not in pairs.jobs:
            return None
        job, last = Job(pairs, name), self.probed.get(name)
        unprobed = Unprobed("only `isn explain` sends the probes that test them")
        if last and last.at > max(job.began_at, pairs.now - _PROBED_SECONDS):
            unprobed = Unprobed(f"last tested {duration(pairs.now - last.at)} ago", last.faults)
        return explain(job, unprobed, self.earlier(job)).response


def _remember(by_job: dict[str, _Finding], job: str, finding: _Finding) -> None:
    by_job.pop(job, None)
    by_job[job] = finding
    if len(by_job) > _MOST_JOBS:
        del by_job[next(iter(by_job))]


class Examiner:
    def __init__(self, controller: Controller, wake: Callable[[], None]) -> None:
        self.controller = controller
        self._wake = wake
        self._loop = asyncio.get_running_loop()
        #: One reading at a time, or a crowd of them would starve the loop of the interpreter.
        self._reading = asyncio.Lock()
        self._probing = asyncio.Lock()
        #: The latest: its job, and when it ended.
        self._survey: tuple[str, float, Survey] | None = None
        #: By job, oldest first: what was found when it had stalled.
        self._found: dict[str, _Finding] = {}
        self._probed: dict[str, _Finding] = {}
        self._sending: set[str] = set()

    async def explain(self, name: str, seconds: float) -> ExplainResponse | None:
        """Return None unless the job has queue pairs, or had some lately."""
        if not (
            self.controller.agents.ended.batches or self.controller.table.flows.qp_number.any()
        ):
            return None
        job = await self._read(name, seconds)
        return await self._explain(job) if job.all else None

    def concerns(self) -> list[Concern]:
        since = self._loop.time() - NEWS_SECONDS
        return [
            Concern(kind="stalled", subject=job, text=f"job {job} stopped: {found.text}")
            for job, found in reversed(self._found.items())
            if found.at > since and found.text
        ]

    def memory(self) -> Memory:
        return Memory(dict(self._found), dict(self._probed))

    async def watch(self) -> None:
        silent: dict[str, None] = {}
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            due = list(silent)  # they have had a while for their last reports to come
            sending = self._sending_jobs()
            for name in sending - self._sending:
                if found := self._found.get(name):
                    self._found[name] = found._replace(text="")
            silent = dict.fromkeys(sorted(self._sending - sending))
            self._sending = sending
            for name in due[:_MOST_JOBS]:
                try:
                    await self._look_at(name)
                except Exception:
                    log.exception("cannot examine job %s", name)

    def _sending_jobs(self) -> set[str]:
        flows = self.controller.table.flows
        rows = np.flatnonzero(flows.live & ~flows.idle & (flows.qp_number > 0))
        one_of_each = np.zeros(flows.job_code[rows].max(initial=0) + 1, np.int64)
        one_of_each[flows.job_code[rows]] = rows
        return set(flows.job[one_of_each[one_of_each > 0]].tolist())

    async def _look_at(self, name: str) -> None:
        began = self._loop.time()
        job = await self._read(name, DEFAULT_EXPLAIN_SECONDS)
        spent = self._loop.time() - began
        if job.stalls and (causes := (await self._explain(job)).causes):
            log.warning("job %s stopped: %s", name, causes[0].text)
        await asyncio.sleep(spent / _SHARE)

    async def _read(self, name: str, seconds: float) -> Job:
        async with self._reading:
            flows = await read_flows(self.controller)
            pairs = Pairs(self.controller, flows, seconds, self._loop.time())
            return await asyncio.to_thread(Job, pairs, name)

    async def _explain(self, job: Job) -> ExplainResponse:
        survey = await self._probe(job)
        if survey and survey.probes:  # the loads must be those that the probes met
            later = await self._read(job.name, job.pairs.seconds)
            if later.all:
                later.pace = job.pace or later.pace  # probes take some of a small host's time
                later.peak = job.peak or later.peak
                job = later
        now = self._loop.time()
        earlier = self.memory().earlier(job)
        probed = survey or Unprobed("the controller is busy with another job's probes")
        async with self._reading:
            response, faults = await asyncio.to_thread(explain, job, probed, earlier)
        if survey and survey.tests:
            _remember(self._probed, job.name, _Finding(now, faults))
        if job.stalls and response.causes:
            found = _Finding(now, faults or earlier, response.causes[0].text)
            _remember(self._found, job.name, found)
        return response

    async def _probe(self, job: Job) -> Survey | None:
        """Those who ask about one job at one time share a survey."""
        asked_at = self._loop.time()
        try:
            await asyncio.wait_for(self._probing.acquire(), _PATIENCE_SECONDS)
        except asyncio.TimeoutError:
            return None
        try:
            if not (self._survey and self._survey[0] == job.name and self._survey[1] > asked_at):
                survey = Survey(self.controller, self._wake)
                await survey.run(*await asyncio.to_thread(job.to_probe))
                self._survey = job.name, self._loop.time(), survey
            return self._survey[2]
        finally:
            self._probing.release()
