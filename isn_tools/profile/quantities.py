"""The words of a profile file: its version, its patterns' names, and `unknown`."""

import re

from isn_controller.errors import InputError, suggestion
from isn_tools.profile.profile import Pattern

#: Of the file.
VERSION = 1
UNKNOWN = "unknown"
_SPELLINGS = {
    Pattern.RING: "ring allreduce ringallreduce allgather reducescatter dataparallel dp ddp fsdp",
    Pattern.ALL_TO_ALL: "alltoall all2all a2a alltoallv expertparallel ep moe",
    Pattern.PIPELINE: "pipeline pipelineparallel pp",
    Pattern.INCAST: "incast gather manytoone alltoone",
}
_PATTERNS = {word: pattern for pattern, words in _SPELLINGS.items() for word in words.split()}


def pattern_named(text: str) -> Pattern | None:
    return _PATTERNS.get(re.sub(r"[\s_\-]", "", text.casefold()))


def parse_pattern(text: str) -> Pattern:
    if not (pattern := pattern_named(text)):
        names = [each.value for each in Pattern]
        raise InputError(f"{text!r:.60} is not one of {', '.join(names)}{suggestion(text, names)}")
    return pattern
