"""The one source of findings. The API and the page both ask here, and neither judges for itself."""

import asyncio

from isn.v1.diagnosis_pb2 import ExplainResponse, GetStatusResponse
from isn_controller.controller import Controller
from isn_controller.defaults import DEFAULT_EXPLAIN_SECONDS
from isn_controller.diagnosis.explain import explain
from isn_controller.diagnosis.reading import Reading, read_flows
from isn_controller.diagnosis.roce.examiner import Examiner
from isn_controller.diagnosis.roce.pairs import Pairs
from isn_controller.diagnosis.snapshot import JobSnapshot
from isn_controller.diagnosis.status import summarise
from isn_controller.state.assembly import DaemonState


class Findings:
    """All that can be said of one instant with no probes. It is made on the event loop, and its
    methods, which take long, are for one other thread at a time."""

    def __init__(self, reading: Reading, examiner: Examiner) -> None:
        self.reading = reading
        instant = DEFAULT_EXPLAIN_SECONDS, reading.now, reading.troubles
        self._snapshot = JobSnapshot(examiner.controller, reading.flows, "", *instant)
        self.pairs = Pairs(examiner.controller, reading.flows, *instant)
        self.windows = self._snapshot.windows
        self._stopped = examiner.concerns()
        self._memory = examiner.memory()

    def status(self) -> GetStatusResponse:
        return summarise(self.reading, self.pairs, self._stopped)

    def explain(self, job: str) -> ExplainResponse:
        """Raise NotFoundError if nothing is known of the job."""
        return explain(self._snapshot.of_job(job), self._memory.explain(self.pairs, job))


class Diagnosis:
    def __init__(self, state: DaemonState) -> None:
        self._state = state
        self._leadership = state.leadership
        #: One explanation at a time, or a crowd of them would starve the loop of the interpreter.
        self._explaining = asyncio.Lock()
        self._examiner: Examiner | None = None
        self._watching: asyncio.Task[None] | None = None
        self._leadership.on_change.append(self._follow_leadership)

    async def findings(self) -> Findings:
        """Raise StandbyError unless this controller leads."""
        controller = self._leadership.leading()
        examiner = self._examiner_of(controller)
        flows = await read_flows(controller)
        return Findings(Reading.of(self._state, controller, flows, _now()), examiner)

    async def explain(self, job: str, seconds: float) -> ExplainResponse:
        """Test a RoCE job's links with probes, and then explain the job."""

        async def alone() -> ExplainResponse:
            try:
                controller = self._leadership.leading()
                flows = await read_flows(controller)
                snapshot = JobSnapshot(controller, flows, job, seconds, _now())
                return await asyncio.to_thread(explain, snapshot, roce)
            finally:
                self._explaining.release()

        examiner = self._examiner_of(self._leadership.leading())
        roce = await asyncio.shield(examiner.explain(job, seconds))
        await self._explaining.acquire()
        return await asyncio.shield(alone())

    def _examiner_of(self, controller: Controller) -> Examiner:
        if not self._examiner or self._examiner.controller is not controller:
            self._stop_watching()
            self._examiner = Examiner(controller, self._leadership.wake)
            self._watching = asyncio.create_task(self._examiner.watch())
        return self._examiner

    def _follow_leadership(self) -> None:
        if controller := self._leadership.controller:
            self._examiner_of(controller)
        else:
            self._stop_watching()

    def _stop_watching(self) -> None:
        if self._watching:
            self._watching.cancel()
        self._examiner = self._watching = None


def _now() -> float:
    return asyncio.get_running_loop().time()
