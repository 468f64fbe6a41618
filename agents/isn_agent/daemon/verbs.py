"""The processes that have the verbs shim, on the local socket, and their queue pairs' intents.

An id is private to its connection, so no process can touch another's queue pairs. A user who is
neither root nor the agent's is believed only about those that the kernel says are theirs.
"""

import asyncio
import logging
import math
import os
import time
from collections import Counter, defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

from isn.v1 import agent_pb2, evidence_pb2, flow_pb2
from isn_agent import settings
from isn_agent.daemon.owners import Peer, is_trusted
from isn_agent.daemon.upstream import Upstream
from isn_agent.linux import processes
from isn_agent.rdma import netlink
from isn_agent.rdma.messages import FACT_WORDS, MAX_LINE_BYTES, Facts, unsigned
from isn_agent.rdma.offers import Answer, Asker, Offers, Question
from isn_agent.rdma.ports import family_of, source_port, why_not_steerable
from isn_agent.rdma.queue_pair import QueuePair
from isn_agent.rdma.sampler import Sampler
from isn_common.rate_limit import RateLimit

log = logging.getLogger(__name__)

MAX_PER_USER = 32_768
_MAX_VARIABLES, _MAX_QUESTIONS, _MAX_UNSENT_BYTES = 32, 256, 1 << 20
_LINES_PER_SECOND, _LINE_BURST = 10_000, 65_536
_ENDED_SECONDS, _MAX_ENDED = 15.0, 4096
#: How long an ending agent reads on, for the last words of a job that has just ended.
_DRAIN_SECONDS = 0.5
#: A job may connect while its own agent is still on its first try to reach the controller.
_FIRST_TRY_SECONDS = 0.5
#: Intents go in batches, since a rank that is connecting waits for whatever else the agent does.
_BATCH_SECONDS = 0.05


@dataclass(eq=False)
class _Process:
    peer: Peer
    prefix: str
    writer: asyncio.StreamWriter
    asker: Asker
    program: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    pairs: dict[int, QueuePair] = field(default_factory=dict)
    questions: set[asyncio.Task[None]] = field(default_factory=set)
    logged: set[str] = field(default_factory=set)

    @property
    def job(self) -> str:
        return settings.job_name(self.environment, self.program)

    def send(self, line: str) -> None:
        if self.writer.transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
            self.writer.transport.abort()  # it has stopped reading
        elif not self.writer.is_closing():
            self.writer.write(line.encode() + b"\n")

    def note(self, facts: Facts, reason: str) -> None:
        """Log a reason once, though hundreds of queue pairs may share it."""
        if reason not in self.logged and len(self.logged) < 16:
            self.logged.add(reason)
            name = f"{facts.device}/{facts.number}"
            log.info("leaving queue pair %s of process %d alone: %s", name, self.peer.pid, reason)


class Verbs:
    def __init__(self, upstream: Upstream, weight: float | None, enforce: settings.Enforce) -> None:
        self._upstream = upstream
        self._weight = weight
        self._enforce = enforce
        self._offers = Offers(upstream.request_ports)
        self.sampler = Sampler(self._report)
        self._processes: dict[str, _Process] = {}
        self._handlers: set[asyncio.Future[None]] = set()
        self._numbers = count(1)
        self._changed: dict[QueuePair, None] = {}
        self._held: Counter[int] = Counter()
        self._line_limits: dict[int, RateLimit] = {}
        #: By source, destination and source port, which is all that a pin can tell apart.
        self._sharing: dict[tuple[str, str, int], set[QueuePair]] = defaultdict(set)
        #: Each with when it ended. Healthy ones do not crowd out those that failed.
        self._failed: deque[tuple[float, QueuePair]] = deque(maxlen=_MAX_ENDED)
        self._finished: deque[tuple[float, QueuePair]] = deque(maxlen=_MAX_ENDED)
        upstream.telemetry_sources.append(self._add_telemetry)
        upstream.on_disconnect.append(self._offers.stream_ended)

    def ports_of_others(self, uid: int) -> set[int]:
        return {
            port
            for (_, _, port), pairs in self._sharing.items()
            if any(pair.uid != uid for pair in pairs)
        }

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = Peer.of(writer)
        process = _Process(peer, f"qp/{peer.pid}.{next(self._numbers)}", writer, Asker(peer.uid))
        self._processes[process.prefix] = process
        limit = self._line_limits.setdefault(peer.uid, RateLimit(_LINES_PER_SECOND, _LINE_BURST))
        done = asyncio.get_running_loop().create_future()
        self._handlers.add(done)
        try:
            for number in count(1):
                if not (line := await reader.readline()).endswith(b"\n"):
                    break
                if len(line) > MAX_LINE_BYTES:
                    raise ValueError(f"a line is longer than {MAX_LINE_BYTES:,} bytes")
                text = line[:-1].decode(errors="replace")
                if not text.isprintable():
                    text = "".join(filter(str.isprintable, text))
                self._take_line(process, text)
                limit.spend(1)
                if (delay := limit.delay(time.monotonic())) or number % 256 == 0:
                    await asyncio.sleep(delay)
        except ValueError as error:
            log.warning("dropping process %d of user %d: %s", peer.pid, peer.uid, error)
        except (OSError, asyncio.CancelledError):
            pass
        finally:
            for question in process.questions:
                question.cancel()
            for key in list(process.pairs):
                self._end(process, key)
            del self._processes[process.prefix]
            writer.close()
            self._handlers.remove(done)
            done.set_result(None)

    async def finish(self) -> bool:
        """Tell whether there are samples that the controller should have before the agent ends."""
        if self._handlers:
            await asyncio.wait(self._handlers, timeout=_DRAIN_SECONDS)
        self._changed.clear()
        return bool(self._sharing or self._failed or self._finished)

    def take(self, response: agent_pb2.SessionResponse) -> None:
        self._offers.take(response.port_offers)
        for rejection in response.rejections:  # as a rule, a NIC is outside the fabric
            if found := self._find(rejection.id):
                process, key = found
                process.note(process.pairs[key].facts, rejection.reason)
                self._remove(process, key)
        for assignment in response.assignments:
            steered = assignment.mechanism == flow_pb2.MECHANISM_STEER
            confirmed = assignment.state == flow_pb2.STATE_CONFIRMED
            if steered and confirmed and (found := self._find(assignment.id)):
                process, key = found
                intent = process.pairs[key].intent
                port = assignment.stripes[0].src_port
                if intent["can_reconnect"] and port not in (0, intent["src_port"]):
                    process.send(f"move {key} {port}")

    def _find(self, flow_id: str) -> tuple[_Process, int] | None:
        prefix, _, key = flow_id.rpartition("/")
        process = self._processes.get(prefix)
        return (process, int(key)) if process and int(key) in process.pairs else None

    def _take_line(self, process: _Process, line: str) -> None:
        now = time.monotonic()
        match line.split(" "):
            case ["program", *name]:
                process.program = " ".join(name)
            case ["env", name, *value] if len(process.environment) < _MAX_VARIABLES:
                process.environment[name] = " ".join(value)
            case ["ask", key, *words, site, age, in_init, budget]:
                question = Question(
                    Facts.parse(words),
                    unsigned(site, 64),
                    unsigned(age, 63) / 1e6,
                    unsigned(in_init, 32),
                    unsigned(budget, 32) / 1e6,
                )
                self._ask(process, unsigned(key, 32), question)
            case ["connected", key, *words]:
                facts = Facts.parse(words[:FACT_WORDS])
                label, turn, read_back, movable, *reason = words[FACT_WORDS:]
                answer = Answer(unsigned(label, 20), unsigned(turn, 32), " ".join(reason)[:255])
                port = _port_of(facts, answer.label, unsigned(read_back, 32))
                self._add(process, unsigned(key, 32), facts, answer, port, movable == "1")
            case ["ready", key, psn]:
                pair = process.pairs.get(unsigned(key, 32))
                if pair and pair.sent and pair.sent.psn is None:
                    pair.sent.observe(unsigned(psn, 32), now, slack=math.inf)
            case ["moved", key, new_port, error]:
                if pair := process.pairs.get(unsigned(key, 32)):
                    self._moved(process, pair, unsigned(new_port, 16), unsigned(error, 16))
            case ["ended", key, state, send_psn, receive_psn]:
                if (pair := process.pairs.get(unsigned(key, 32))) and state != "-1":
                    psns = unsigned(send_psn, 32), unsigned(receive_psn, 32)
                    pair.observe(netlink.Reading(unsigned(state, 8), *psns), now, slack=math.inf)
                self._end(process, unsigned(key, 32))
            case _:
                raise ValueError(f"the shim has no such line as {line!r:.60}")

    def _ask(self, process: _Process, key: int, question: Question) -> None:
        def reply(answer: Answer) -> None:
            reason = " ".join(answer.reason.split())[:200]
            process.send(f"label {key} {answer.label} {answer.turn} {reason}")

        async def wait_for_offer(question: Question) -> None:
            began = time.monotonic()
            if not self._upstream.tried.is_set():
                with suppress(asyncio.TimeoutError):
                    seconds = min(question.patience / 2, _FIRST_TRY_SECONDS)
                    await asyncio.wait_for(self._upstream.tried.wait(), seconds)
            reply(await self._offers.answer(process.asker, question, began))

        if reason := self._why_not_steered(process, question.facts):
            reply(Answer(reason=reason))
            return
        process.asker.job = process.job
        self._upstream.set_traffic_class(question.facts.src, question.facts.traffic_class)
        task = asyncio.create_task(wait_for_offer(question))
        process.questions.add(task)
        task.add_done_callback(process.questions.discard)

    def _why_not_steered(self, process: _Process, facts: Facts) -> str:
        if reason := facts.why_left_alone() or self._why_not_placed(process):
            return reason
        if not _may_steer(process):
            return "ISN_PATHS allows only pins"
        if facts.own_label:
            return "the program set its own flow label"
        if reason := why_not_steerable(facts.driver):
            return reason
        if len(process.questions) >= _MAX_QUESTIONS:
            return f"its process has {_MAX_QUESTIONS} others waiting"
        return self._why_not_believed(process, facts)

    def _why_not_placed(self, process: _Process) -> str:
        try:
            allowed = self._enforce.paths and settings.enforcement(process.environment).paths
        except ValueError as error:
            return str(error)
        return "" if allowed else "ISN_ENFORCE leaves paths alone"

    def _why_not_believed(self, process: _Process, facts: Facts) -> str:
        uid = process.peer.uid
        if self._held[uid] >= MAX_PER_USER:
            return f"a user may have {MAX_PER_USER:,} queue pairs on a host, and this one does"
        if is_trusted(uid):
            return ""
        if address := self.sampler.address_of(facts):
            with suppress(OSError):
                reading = netlink.read([address])[0]
                if reading and reading.thread and processes.uid(reading.thread) == uid:
                    return ""
        return f"the kernel does not show the agent that it belongs to user {uid}"

    def _add(
        self, process: _Process, key: int, facts: Facts, answer: Answer, port: int, movable: bool
    ) -> None:
        self._end(process, key)
        if reason := facts.why_left_alone() or self._why_not_believed(process, facts):
            process.note(facts, reason)
            return
        self._upstream.set_traffic_class(facts.src, facts.traffic_class)
        may_place = not self._why_not_placed(process)
        intent = {
            "id": f"{process.prefix}/{key}",
            "job": process.job,
            "weight": self._weight,
            "can_pin": may_place,
            "can_reconnect": may_place and movable and _may_steer(process),
            "queue_pair": {
                "number": facts.number,
                "peer_number": facts.peer_number,
                "turn": answer.turn,
                "why_not_steered": answer.reason,
            },
        }
        pair = QueuePair(intent, facts, process.peer.uid, time.monotonic())
        process.pairs[key] = pair
        self._held[pair.uid] += 1
        self._set_port(pair, port)
        self.sampler.add(pair)
        self._report(pair)

    def _set_port(self, pair: QueuePair, port: int) -> None:
        """A pin must take in no other user's packets, as one for a shared or unknown port would."""
        pair.describe({"src_port": port})
        sharing = self._sharing[pair.facts.src, pair.facts.dst, port]
        if not is_trusted(pair.uid) and (not port or any(p.uid != pair.uid for p in sharing)):
            pair.describe({"can_pin": False})
        sharing.add(pair)

    def _free_port(self, pair: QueuePair) -> None:
        header = pair.facts.src, pair.facts.dst, pair.intent["src_port"]
        self._sharing[header].remove(pair)
        if not self._sharing[header]:
            del self._sharing[header]

    def _moved(self, process: _Process, pair: QueuePair, port: int, error: int) -> None:
        if error:
            process.note(pair.facts, f"its NIC will not change its port: {os.strerror(error)}")
            pair.describe({"can_reconnect": False})
        else:
            self._free_port(pair)
            self._set_port(pair, port)
        self._report(pair)

    def _report(self, pair: QueuePair) -> None:
        if not self._changed:
            asyncio.get_running_loop().call_later(_BATCH_SECONDS, self._send_changes)
        self._changed[pair] = None

    def _send_changes(self) -> None:
        for pair in self._changed:
            if pair.has_news and not pair.ended:
                if pair.reported is None:
                    self._upstream.put(flow_pb2.Intent(**pair.intent))
                pair.reported = pair.activity
                self._upstream.set_activity(flow_pb2.Activity(id=pair.intent["id"], idle=pair.idle))
        self._changed.clear()

    def _end(self, process: _Process, key: int) -> None:
        if key in process.pairs:
            pair = self._remove(process, key)
            ended = self._finished if pair.failed_at is None else self._failed
            ended.append((time.monotonic(), pair))

    def _remove(self, process: _Process, key: int) -> QueuePair:
        pair = process.pairs.pop(key)
        pair.end()
        self._held[pair.uid] -= 1
        self._free_port(pair)
        self.sampler.remove(pair)
        self._upstream.withdraw(pair.intent["id"])
        return pair

    def _add_telemetry(self, telemetry: evidence_pb2.Evidence) -> None:
        now = time.monotonic()
        for ended in (self._failed, self._finished):
            while ended and now - ended[0][0] > _ENDED_SECONDS:
                ended.popleft()
        pairs = [pair for _, pair in (*self._failed, *reversed(self._finished))][:_MAX_ENDED]
        live = [pair for process in self._processes.values() for pair in process.pairs.values()]
        pairs += sorted(live, key=lambda pair: pair.failed_at is None)
        for pair in pairs:
            pair.write_sample(telemetry.queue_pairs.add(), now)


def _may_steer(process: _Process) -> bool:
    try:
        return settings.may_steer(process.environment)
    except ValueError:
        return False


def _port_of(facts: Facts, label: int, read_back: int) -> int:
    """Return the queue pair's real source port, or 0 if its NIC does not tell."""
    if family_of(facts.driver).follows_label:
        return source_port(label or facts.own_label, facts.number, facts.peer_number)
    # A driver that does not tell gives the flow label back.
    return read_back if read_back != facts.own_label and read_back <= 0xFFFF else 0
