"""One rank's part in a collective, written down before it runs.

A schedule has steps. A step's messages travel at once, and it ends when all that it expects has
arrived and all that it sends has left. Rules act on each slice as it arrives, which makes a
pipeline. A schedule names places in buffers and holds no data, so it is made once for each length,
and code that is not Python can follow it.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from synccl.net.wire import Pattern

#: Buffers that are not the caller's: a slice that has just arrived, and working memory.
BORROWED, SCRATCH = -1, 0


@dataclass(frozen=True, slots=True)
class Span:
    """Elements of one of a run's buffers."""

    buffer: int
    start: int
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, part: slice) -> "Span":
        start, stop, _ = part.indices(self.length)
        return Span(self.buffer, self.start + start, max(stop - start, 0))


NOTHING = Span(SCRATCH, 0, 0)


class Verb(IntEnum):
    SEND = 0
    COMBINE = 1
    COPY = 2
    DIVIDE = 3


class Action(NamedTuple):
    verb: Verb
    a: Span
    b: Span = NOTHING
    out: Span = NOTHING
    peer: int = 0
    pattern: Pattern = Pattern.SMALL
    tag: int = 0


@dataclass(eq=False)
class Rule:
    #: How many messages must have brought a slice before the actions apply to it.
    needs: int
    actions: list[Action] = field(default_factory=list)


@dataclass(eq=False)
class Message:
    peer: int
    tag: int
    place: Span
    rules: list[Rule] = field(default_factory=list)


@dataclass
class Step:
    #: Done in order, as the step begins.
    actions: list[Action] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    rules: list[Rule] = field(default_factory=list)


class Schedule:
    """All ranks must `finish` equally many steps, even those in which they do nothing."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.steps = [Step()]
        self.scratch_length = 0
        #: The peer and pattern of each channel that it sends on.
        self.channels: set[tuple[int, Pattern]] = set()
        self.pattern = Pattern.SMALL
        #: By peer, the elements that ISN is to be told of.
        self.announced: Mapping[int, int] | None = None
        #: For a pump, to keep the form that it reads.
        self.compiled: object = None
        self._buffers = 0
        self._rule: Rule | None = None

    def buffer(self, length: int) -> Span:
        """Stand for the next of the buffers that a run is given."""
        self._buffers += 1
        return Span(self._buffers, 0, length)

    def scratch(self, length: int) -> Span:
        self.scratch_length += length
        return Span(SCRATCH, self.scratch_length - length, length)

    def use(self, pattern: Pattern, elements_by_peer: Mapping[int, int] | None = None) -> None:
        """Choose the connections to send on, and say what the operation will send."""
        self.pattern = pattern
        self.announced = elements_by_peer

    def send(self, peer: int, tag: int, data: Span) -> None:
        """The data must stay as it is until the peer can have received it."""
        self.channels.add((peer, self.pattern))
        self._add(Action(Verb.SEND, data, peer=peer, pattern=self.pattern, tag=tag))

    def expect(self, peer: int, tag: int, into: Span) -> Message:
        message = Message(peer, tag, into)
        self.steps[-1].messages.append(message)
        return message

    def borrow(self, peer: int, tag: int, length: int) -> Message:
        """Expect a message that has no place of its own. Only its rule can use its `place`."""
        return self.expect(peer, tag, Span(BORROWED, 0, length))

    def combine(self, a: Span, b: Span, out: Span) -> None:
        self._add(Action(Verb.COMBINE, a, b, out))

    def copy(self, source: Span, out: Span) -> None:
        self._add(Action(Verb.COPY, source, out=out))

    def divide(self, total: Span) -> None:
        """Turn what all ranks' elements combine to into the result. Only an average changes."""
        self._add(Action(Verb.DIVIDE, total, out=total))

    @contextmanager
    def when(self, *messages: Message) -> Iterator[None]:
        """Apply the actions inside to each slice, once all of these messages have brought it.

        The messages and the actions' spans have one length. A message's rules must be consecutive.
        """
        if messages:
            self._rule = Rule(len(messages))
            self.steps[-1].rules.append(self._rule)
            for message in messages:
                message.rules.append(self._rule)
        yield
        self._rule = None

    def finish(self) -> None:
        """End a step. The last one needs no call."""
        self.steps.append(Step())

    def _add(self, action: Action) -> None:
        (self._rule or self.steps[-1]).actions.append(action)
