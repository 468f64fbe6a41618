"""YAML that remembers its line numbers.

Scalars stay text, so a port `1:30` or a host `no` means what it says; the schema converts them.
Building from parser events lets depth and alias expansion be bounded before they cost anything.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from isn_controller.errors import InputError
from isn_controller.textfile import read_bytes

MAX_DEPTH = 32
#: Keys, scalars and collections. The long form of the largest `clos` block has fewer.
MAX_VALUES = 12_000_000
MAX_ALIASED_VALUES = 5_000_000
#: Aliases may save typing, but a small file may not cost as much as a large one.
_FREELY_ALIASED = 100_000
_ALIASED_FOR_EACH_WRITTEN = 50
#: Long text counts as several values.
_CHARACTERS_A_VALUE = 64
_NULLS = frozenset(("", "~", "null", "Null", "NULL"))
#: An entry cannot do without these, so there the word `null` is a name.
_NAME_KEYS = ("name", "node", "interface")


class Mapping(dict[str, Any]):
    """A key without a value is only in `lines`."""

    __slots__ = ("line", "lines")
    line: int
    lines: dict[str, int]


class Items(list[Any]):
    __slots__ = ("is_mapping", "line", "lines")
    #: While it is built, a mapping is a list of keys and values in turn.
    is_mapping: bool
    line: int
    lines: list[int]


def line_of(document: Any, place: Sequence[str | int]) -> int:
    """Return the line of the value at a path of keys and indices, or of its nearest parent."""
    line = getattr(document, "line", 1)
    for key in place:
        try:
            line, document = document.lines[key], document[key]
        except (AttributeError, LookupError, TypeError):
            break
    return int(line)


def load(path: Path, fold_keys: bool = True, most_values: int = MAX_VALUES) -> Any:
    """Return the file's one document, by default with its keys in lower case."""
    try:
        return _build(read_bytes(path), path, fold_keys, most_values)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"{path}:{line}: not valid YAML: {cause}") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path}: not UTF-8 text ({error.reason}); save it as UTF-8") from None


class _Anchor(NamedTuple):
    value: Any
    #: With all aliases in it expanded: its values, and its levels of nesting.
    size: int
    depth: int


def _build(data: bytes, path: Path, fold_keys: bool, most_values: int) -> Any:
    documents = top = Items()
    top.lines = []
    #: For each open collection: its parent, its anchor, and `count` and `deepest` at its start.
    stack: list[tuple[Items, str | None, int, int]] = []
    anchors: dict[str, _Anchor] = {}
    count = 0
    aliased = 0
    deepest = 0
    event: Any
    for event in yaml.parse(data, yaml.CSafeLoader):
        line = event.start_mark.line + 1
        kind = type(event)
        value: Any
        if kind is yaml.ScalarEvent:
            value = event.value
            if value in _NULLS and not event.style and not _is_name(value, top, len(stack)):
                value = None
            size = 1 + len(event.value) // _CHARACTERS_A_VALUE
            count += size
            if event.anchor:
                anchors[event.anchor] = _Anchor(value, size, 0)
        elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
            stack.append((top, event.anchor, count, deepest))
            count += 1
            deepest = len(stack)
            _check_depth(deepest, path, line)
            top = Items()
            top.line, top.lines = line, []
            top.is_mapping = kind is yaml.MappingStartEvent
            continue
        elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
            value = _pair_up(top, path, fold_keys) if kind is yaml.MappingEndEvent else top
            line = value.line
            top, name, count_before, deepest_before = stack.pop()
            if name:
                anchors[name] = _Anchor(value, count - count_before, deepest - len(stack))
            deepest = max(deepest, deepest_before)
        elif kind is yaml.AliasEvent:
            if event.anchor not in anchors:
                raise InputError(f"{path}:{line}: *{event.anchor:.60} refers to no earlier anchor")
            value, size, depth = anchors[event.anchor]
            count += size
            aliased += size
            deepest = max(deepest, len(stack) + depth)
            _check_depth(deepest, path, line)
            _check_aliases(aliased, count - aliased, path, line)
        else:
            continue
        if count - aliased > most_values:
            raise InputError(f"{path}:{line}: more than {most_values:,} values, which is the limit")
        if stack or value is not None:
            top.append(value)
            top.lines.append(line)
        if not stack and len(documents) > 1:
            raise InputError(f"{path}:{line}: a second document starts here; keep one")
    return documents[0] if documents else None


def _is_name(word: str, parent: Items, depth: int) -> bool:
    """Whether a `null` is a key or an entry's name. The document's own name is optional."""
    if not word.isalpha() or depth == 0 or not parent.is_mapping:
        return False
    if len(parent) % 2 == 0:
        return True
    return depth > 1 and isinstance(parent[-1], str) and parent[-1].lower() in _NAME_KEYS


def _check_depth(depth: int, path: Path, line: int) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"{path}:{line}: nested more than {MAX_DEPTH} levels deep")


def _check_aliases(aliased: int, written: int, path: Path, line: int) -> None:
    limit = min(MAX_ALIASED_VALUES, _FREELY_ALIASED + _ALIASED_FOR_EACH_WRITTEN * written)
    if aliased > limit:
        raise InputError(
            f"{path}:{line}: aliases expand past {limit:,} values, which is the limit for a file "
            "of this size; use fewer or smaller ones"
        )


def _pair_up(items: Items, path: Path, fold_keys: bool) -> Mapping:
    mapping = Mapping()
    mapping.line, mapping.lines = items.line, {}
    for key, value, line in zip(items[::2], items[1::2], items.lines[::2], strict=True):
        if not isinstance(key, str):
            raise InputError(f"{path}:{line}: a key must be plain text")
        key = key.lower() if fold_keys else key
        if key in mapping.lines:
            raise InputError(
                f"{path}:{line}: {key:.60} repeats line {mapping.lines[key]}; keep one"
            )
        mapping.lines[key] = line
        if value is not None:
            mapping[key] = value
    merged = mapping.pop("<<", [])
    for defaults in merged if isinstance(merged, list) else [merged]:
        if not isinstance(defaults, dict):
            raise InputError(f"{path}:{mapping.lines['<<']}: << must refer to a mapping")
        mapping.update({key: value for key, value in defaults.items() if key not in mapping})
    return mapping
