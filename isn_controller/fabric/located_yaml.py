"""YAML that remembers its line numbers.

Scalars stay text, so a port `1:30` or a host `no` means what it says; the schema converts them.
Building from parser events lets depth and alias expansion be bounded before they cost anything.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from isn_controller.errors import InputError
from isn_controller.textfile import read_bytes

MAX_DEPTH = 32
MAX_ALIASED_VALUES = 5_000_000
_NULLS = frozenset(("", "~", "null", "Null", "NULL"))


class Mapping(dict[str, Any]):
    """A key without a value is only in `lines`."""

    __slots__ = ("line", "lines")
    line: int
    lines: dict[str, int]


class Items(list[Any]):
    __slots__ = ("line", "lines")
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


def load(path: Path, fold_keys: bool = True) -> Any:
    """Return the file's one document, by default with its keys in lower case."""
    try:
        return _build(read_bytes(path), path, fold_keys)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"{path}:{line}: not valid YAML: {cause}") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path}: not UTF-8 text ({error.reason}); save it as UTF-8") from None


def _build(data: bytes, path: Path, fold_keys: bool) -> Any:
    documents = top = Items()
    top.lines = []
    stack: list[tuple[Items, str | None, int]] = []
    anchors: dict[str, tuple[Any, int]] = {}
    count = aliased = 0
    event: Any
    for event in yaml.parse(data, yaml.CSafeLoader):
        line = event.start_mark.line + 1
        kind = type(event)
        count += 1
        value: Any
        if kind is yaml.ScalarEvent:
            value = None if event.value in _NULLS and not event.style else event.value
            anchor, size = event.anchor, 1
        elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
            if len(stack) == MAX_DEPTH:
                raise InputError(f"{path}:{line}: nested more than {MAX_DEPTH} levels deep")
            stack.append((top, event.anchor, count))
            top = Items()
            top.line, top.lines = line, []
            continue
        elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
            value = _pair_up(top, path, fold_keys) if kind is yaml.MappingEndEvent else top
            top, anchor, start = stack.pop()
            line, size = value.line, count - start
        elif kind is yaml.AliasEvent:
            if event.anchor not in anchors:
                raise InputError(f"{path}:{line}: *{event.anchor} refers to no earlier anchor")
            anchor, (value, size) = None, anchors[event.anchor]
            count, aliased = count + size, aliased + size
            if aliased > MAX_ALIASED_VALUES:
                raise InputError(
                    f"{path}:{line}: aliases expand past {MAX_ALIASED_VALUES:,} values"
                )
        else:
            continue
        if anchor:
            anchors[anchor] = value, size
        if stack or value is not None:
            top.append(value)
            top.lines.append(line)
    if len(documents) > 1:
        raise InputError(f"{path}:{documents.lines[1]}: a second document starts here; keep one")
    return documents[0] if documents else None


def _pair_up(items: Items, path: Path, fold_keys: bool) -> Mapping:
    mapping = Mapping()
    mapping.line, mapping.lines = items.line, {}
    for key, value, line in zip(items[::2], items[1::2], items.lines[::2], strict=True):
        if not isinstance(key, str):
            raise InputError(f"{path}:{line}: a key must be plain text")
        key = key.lower() if fold_keys else key
        if key in mapping.lines:
            raise InputError(f"{path}:{line}: {key} repeats line {mapping.lines[key]}; keep one")
        mapping.lines[key] = line
        if value is not None:
            mapping[key] = value
    merged = mapping.pop("<<", [])
    for defaults in merged if isinstance(merged, list) else [merged]:
        if not isinstance(defaults, dict):
            raise InputError(f"{path}:{mapping.lines['<<']}: << must refer to a mapping")
        mapping.update({key: value for key, value in defaults.items() if key not in mapping})
    return mapping
