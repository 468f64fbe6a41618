"""NCCL's messages, picked out of a job's output, each with the process that wrote it.

NCCL writes `host:pid:thread [gpu] NCCL INFO message`. A launcher may put a label in front, and
any other output may stick to the host's name.
"""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import webencodings

from isn_controller.errors import InputError
from isn_tools.plan.nccl_calls import MAX_CALLS, TimedCall, call_fields, time_in

_BLOCK_BYTES = 1 << 20
#: NCCL cuts its messages at about 2,000 characters. What follows is another program's output.
_MESSAGE_CHARACTERS = 4000
#: A name with more lines than this is not the end of another's, torn at the same place each time.
_TORN_LINES = 3
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_WANTED = re.compile(
    r"Channel \d+(?:/\d+ ?:(?!.{,40} via [^N])| ?:)|Ring |Connected [aNb]|Bootstrap ?:|NCCL_IB_QPS"
    r"|NET/[^:\n]{1,60}: (?:Using|Made|GPU)|(?:\[Rank \d+\] )?(?:\w+ )?comm \w+ rank \d+ nranks"
)
#: Read backwards: the GPU, thread, pid and host. A redacted host may be in brackets.
_HEAD = re.compile(r"\](\d+-?)\[ (\d+):(\d+):((?:>[^<>]*<|\][^\[\]]*\[|\}[^{}]*\{)?[\w.*$\-]*)")
#: Of mpirun, of Ray, and of srun or pdsh.
_LABEL = re.compile(r"\[\d+,\d+\]|ip=[\d.]+|^ *[\w.\-]+: ")
_ONCE_A_PROCESS = ("Bootstrap", "NET/IB : Using")


class Writer(NamedTuple):
    host: str
    pid: str
    thread: str
    gpu: str
    #: What the launcher calls the process, if it says.
    label: str


class Records:
    def __init__(self, with_calls: bool) -> None:
        self._with_calls = with_calls
        self._records: deque[tuple[Writer, str | TimedCall]] = deque()
        self._lines: Counter[Writer] = Counter()
        self._once: dict[tuple[str, str], set[str]] = defaultdict(set)
        self._calls = 0
        #: Every `[send]` and `[receive]`, whole or torn.
        self.connection_lines = 0
        #: Lines that Ray says it left out.
        self.repeats = 0

    def read(self, path: Path) -> None:
        for block in _blocks(path):
            self.connection_lines += block.count("[send]") + block.count("[receive]")
            self.repeats += sum(map(int, re.findall(r"\[repeated (\d{1,9})x across", block)))
            for before, after in pairwise(block.split(" NCCL INFO ")):
                if _WANTED.match(after):
                    self._add(before, after.partition("\n")[0][:_MESSAGE_CHARACTERS])
                elif self._with_calls and (fields := call_fields(after)):
                    self._add(before, (fields, time_in(before.rpartition("\n")[2])))
                    self._calls += 1
            if self._calls > MAX_CALLS:
                raise InputError(f"{path}: over {MAX_CALLS:,} calls; log fewer steps")

    def _add(self, before: str, message: str | TimedCall) -> None:
        if writer := _writer(before.rpartition("\n")[2][-400:]):
            self._records.append((writer, message))
            self._lines[writer] += 1
            if isinstance(message, str) and message.startswith(_ONCE_A_PROCESS):
                self._once[writer[:2]].add(message[:3])

    def drain(self, is_host: Callable[[str], bool]) -> Iterator[tuple[Writer, str | TimedCall]]:
        """Yield the records in order, with other output taken off the hosts' names."""
        hosts = self._true_hosts(is_host)
        writers = {
            writer: writer._replace(host=host)
            for writer in self._lines
            if (host := hosts[writer[:2]]) is not None
        }
        while self._records:
            writer, message = self._records.popleft()
            if known := writers.get(writer):
                yield known, message

    def _true_hosts(self, is_host: Callable[[str], bool]) -> dict[tuple[str, str], str | None]:
        """Return the host of each word and pid. It is None if the word could be several."""
        lines: dict[str, Counter[str]] = defaultdict(Counter)
        for writer, count in self._lines.items():
            lines[writer.pid][writer.host] += count
        hosts: dict[tuple[str, str], str | None] = {}
        for pid, counts in lines.items():
            whole: set[str] = set()
            for word in sorted(counts, key=lambda word: (not is_host(word), -counts[word])):
                endings = [word[i:] for i in range(1, len(word))]
                # Other output may be stuck to a name, or may have torn off its start.
                found = [each for each in endings if each in whole][:1]
                if not found and counts[word] <= _TORN_LINES and not is_host(word):
                    found = [host for host in whole if host.endswith(word)]
                found = [
                    host
                    for host in found
                    if (is_host(host) or counts[host] > counts[word])
                    and not self._once[host, pid] & self._once[word, pid]
                ]
                if not found and counts[word] == 1:
                    found = list(filter(is_host, endings))[:1]
                if is_host(word) or not found:
                    whole.add(word)
                    found = [word]
                hosts[word, pid] = found[0] if len(found) == 1 else None
        return hosts


@lru_cache(1 << 16)
def _writer(head: str) -> Writer | None:
    match = _HEAD.match(head[::-1])
    if not match:
        return None
    label = _LABEL.search(head, 0, len(head) - match.end())
    return _shared_writer(match.groups(), label[0] if label else "")


@lru_cache(1 << 18)
def _shared_writer(backwards: tuple[str, ...], label: str) -> Writer:
    gpu, thread, pid, host = (word[::-1] for word in backwards)
    return Writer(host, pid, thread, gpu, label)


def _blocks(path: Path) -> Iterator[str]:
    """Yield a file's text in blocks of whole lines, without colours."""
    rest = ""
    try:
        with path.open("rb") as file:
            texts, _ = webencodings.iter_decode(iter(partial(file.read, _BLOCK_BYTES), b""), "utf8")
            for text in texts:
                block, _, rest = (rest + text).replace("\r", "\n").rpartition("\n")
                if len(rest) > _BLOCK_BYTES:
                    block, rest = f"{block}\n{rest}", ""
                yield _COLOUR.sub("", block)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    yield _COLOUR.sub("", rest)
