"""Agents' streams, any number of them in one thread."""

import selectors
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from benchmarks.core.daemon import PATIENCE_SECONDS
from benchmarks.core.http2 import Call
from isn.v1.agent_pb2 import SessionRequest, SessionResponse
from isn.v1.flow_pb2 import Intent


class StreamEndedError(ConnectionError):
    pass


class Agent:
    def __init__(self, port: int, name: str) -> None:
        self.call = Call(port, "/isn.v1.AgentService/Session")
        self.lease_seconds = 0.0
        #: For each request: its sequence, and when it was due.
        self.unanswered: deque[tuple[int, float]] = deque()
        #: For each request: when it was due, and how long after that it was acknowledged.
        self.lags: list[tuple[float, float]] = []
        self._name = name
        self._sequence = 0
        self._unassigned: set[str] = set()

    @property
    def is_answered(self) -> bool:
        """Whether each request is acknowledged, and each new flow has an assignment."""
        if not self.unanswered and not self._unassigned:
            return True
        if self.call.ended:
            raise StreamEndedError(f"the daemon ended the stream of {self._name}")
        return False

    def request(self, intents: Sequence[Intent] = (), **fields: Any) -> None:
        self._unassigned.update(intent.id for intent in intents)
        request = SessionRequest(agent=self._name, intents=intents, **fields)
        self.send(request.SerializeToString(), time.monotonic())

    def send(self, encoded: bytes, due: float) -> None:
        """Number an encoded request, and send it. Joined messages decode as one."""
        self._sequence += 1
        self.unanswered.append((self._sequence, due))
        if not self.call.ended:
            self.call.send(encoded + SessionRequest(sequence=self._sequence).SerializeToString())

    def receive(self) -> None:
        for message in self.call.receive():
            response = SessionResponse.FromString(message)
            if response.rejections:
                raise RuntimeError(f"the daemon refused a flow: {response.rejections[0].reason}")
            self.lease_seconds = response.lease_seconds
            if self._unassigned:
                self._unassigned.difference_update(each.id for each in response.assignments)
            while self.unanswered and self.unanswered[0][0] <= response.acknowledged:
                _, due = self.unanswered.popleft()
                self.lags.append((due, time.monotonic() - due))


class Agents(ExitStack):
    """They hear the daemon only while one of these methods runs."""

    def __init__(self, port: int) -> None:
        super().__init__()
        self._port = port
        self._selector = self.enter_context(selectors.DefaultSelector())

    def add(self, name: str) -> Agent:
        agent = Agent(self._port, name)
        self.enter_context(agent.call.socket)
        self._selector.register(agent.call.socket, selectors.EVENT_READ, agent)
        return agent

    def admit(self, by_name: Mapping[str, Sequence[Intent]]) -> list[Agent]:
        """Add agents with their flows, and wait until all have assignments."""
        added = [self.add(name) for name in by_name]
        for agent, intents in zip(added, by_name.values(), strict=True):
            agent.request(intents)
        for agent in added:
            self.await_answers(agent)
        return added

    def ask(self, agent: Agent, intents: Sequence[Intent] = (), **fields: Any) -> None:
        agent.request(intents, **fields)
        self.await_answers(agent)

    def await_answers(self, agent: Agent) -> None:
        if not self.listen_until(lambda: agent.is_answered, PATIENCE_SECONDS):
            raise TimeoutError("the daemon does not answer an agent")

    def listen(self, seconds: float) -> None:
        self.listen_until(lambda: False, seconds)

    def listen_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        """Tell whether the condition came to hold. It reads once, however short the time."""
        deadline = time.monotonic() + seconds
        while not condition():
            for key, _ in self._selector.select(deadline - time.monotonic()):
                key.data.receive()
                if key.data.call.ended:
                    self._selector.unregister(key.fileobj)
            if time.monotonic() >= deadline:
                return condition()
        return True
