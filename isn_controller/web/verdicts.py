"""Each job's latest explanation. There may be thousands of jobs, so they take turns."""

import logging
import math
import time
from typing import NamedTuple

from isn.v1.diagnosis_pb2 import ExplainResponse
from isn_controller.diagnosis.service import Findings
from isn_controller.state.admin import NotFoundError

log = logging.getLogger(__name__)

#: No job is begun after so much CPU time in one turn.
_TURN_SECONDS = 0.05
#: An older verdict is not shown.
_KEPT_SECONDS = 300.0
#: A job that was slow is looked at this many times as often.
_SOONER = 5


class Verdict(NamedTuple):
    at: float
    answer: ExplainResponse


class Verdicts:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._by_job: dict[str, Verdict] = {}

    def latest(self, job: str, now: float) -> Verdict | None:
        verdict = self._by_job.get(job)
        return verdict if verdict and now - verdict.at < _KEPT_SECONDS else None

    def take_turn(self, findings: Findings) -> None:
        """Explain the jobs that have waited longest; and of those never seen, the largest."""
        began, jobs, now = time.thread_time(), findings.reading.jobs, findings.reading.now
        self._by_job = {job: each for job, each in self._by_job.items() if job in jobs}

        def urgency(job: str) -> tuple[float, int]:
            if not (verdict := self._by_job.get(job)):
                return math.inf, len(jobs[job])
            return (now - verdict.at) * (_SOONER if verdict.answer.causes else 1), len(jobs[job])

        for job in sorted(jobs, key=urgency, reverse=True):
            self.explain(findings, job)
            if time.thread_time() - began > _TURN_SECONDS:
                break

    def explain(self, findings: Findings, job: str) -> ExplainResponse | None:
        """Return None if nothing is known of the job."""
        now = findings.reading.now
        if (known := self._by_job.get(job)) and known.at >= now:
            return known.answer
        try:
            answer = findings.explain(job)
        except NotFoundError:
            return None
        except Exception:  # one job must not cost the others their verdicts
            summary = "Unknown: ISN failed to examine the job; see the controller's log."
            answer = ExplainResponse(job=job, verdict="unknown", summary=summary)
            if not (known and known.answer == answer):
                log.exception("cannot examine job %s", job)
        self._by_job[job] = Verdict(now, answer)
        return answer
