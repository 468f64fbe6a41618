"""The controller's configuration file. Its keys are the options of `isn controller`.

It supplies the options' defaults, so flags and variables win, and a new option needs nothing here.
A secret may have been put in the file by mistake, so no message quotes what an unknown key holds.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

from isn_controller.errors import InputError, shortened, suggestion

_MOST_VALUES = 20_000  # take_over may name every switch
_PATHS = ("topology", "state", "tls", "etcd_tls", "snmp", "strategy")
_SECRET = re.compile("pass|secret|token|community|user|key")
_WHERE_SECRETS_GO = (
    "this file takes no secrets; SNMP's go in the file that `snmp` names, keys in the `tls` "
    "folder, and etcd's in ISN_ETCD_USER and ISN_ETCD_PASSWORD"
)
#: In the context's `meta`: by option, its file and line.
_PLACES = "isn.configuration"


def read_configuration(context: typer.Context, path: Path | None) -> Path | None:
    """The callback of --config, which runs before the other options are read."""
    if path is None or context.resilient_parsing:
        return path
    options = {
        option.name: option
        for option in context.command.params
        if option.name and option.name != "config"
    }
    document = _load(path)
    values: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for key, line in document.lines.items():
        name = re.sub(r"[ \-]", "_", key.removeprefix("--"))
        try:
            if name not in options:
                raise InputError(_why_unknown(name, list(options)))
            if name in lines:
                raise InputError(f"{name} repeats line {lines[name]}; keep one")
            lines[name] = line
            values[name] = _value(context, options[name], document.get(key, ""), path.parent)
        except InputError as error:
            raise InputError(f"{path}:{line}: {shortened(error)}") from None
    context.default_map = values
    context.meta[_PLACES] = {name: f"{path}:{line}" for name, line in lines.items()}
    return path


@contextmanager
def checking(context: typer.Context, *names: str) -> Iterator[None]:
    """Give an error the file and line of the first of these options that came from the file."""
    try:
        yield
    except InputError as error:
        for name in names:
            if _source(context, name) == "DEFAULT_MAP":
                cause = re.sub(rf"{flag(name)}(?![\w-])", name, str(error))
                raise InputError(f"{context.meta[_PLACES][name]}: {cause}") from None
        raise


def overridden(context: typer.Context) -> Iterator[str]:
    """Yield a line for each key of the file that lost to a flag or a variable."""
    variables = {option.name: option.envvar for option in context.command.params}
    for name, place in context.meta.get(_PLACES, {}).items():
        source = _source(context, name)
        if source != "DEFAULT_MAP":
            winner = variables[name] if source == "ENVIRONMENT" else "the command line"
            yield f"{place}: {name} is not used, since {winner} sets it"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _source(context: typer.Context, name: str) -> str:
    source = context.get_parameter_source(name)
    return source.name if source else ""


def _load(path: Path) -> Any:
    from isn_controller.topology import located_yaml

    try:
        document = located_yaml.load(path, most_values=_MOST_VALUES)
    except InputError as error:
        cure = "; write `name: value` lines, and quote a value like '*' or '[::1]:50051'"
        raise InputError(f"{error}{cure if 'not valid YAML' in str(error) else ''}") from None
    if document is None:
        document = located_yaml.Mapping()
        document.lines = {}
    if not isinstance(document, located_yaml.Mapping):
        line = located_yaml.line_of(document, [])
        raise InputError(
            f"{path}:{line}: write each setting as `name: value`, like `topology: fabric.yaml`"
        )
    if "<<" in document.lines:
        raise InputError(f"{path}:{document.lines['<<']}: write each setting out, without <<")
    return document


def _why_unknown(name: str, known: list[str]) -> str:
    if _SECRET.search(name):
        return _WHERE_SECRETS_GO
    if name in ("version", "switches", "hosts", "links", "clos"):
        return f"`{name}` belongs in a topology file; name that file with `topology`"
    cure = suggestion(name, known) or "; the keys are the options in `isn controller --help`"
    return f"unknown key {name!r:.60}{cure}"


def _value(context: typer.Context, option: Any, value: Any, folder: Path) -> Any:
    """Return a value as the command line would give it, once its option has accepted it."""
    name = option.name
    if option.multiple:
        value = _names(name, value)
    elif not isinstance(value, str):
        raise InputError(_why_not_one_value(name, value))
    elif not (value := value.strip()):
        raise InputError(f"{name} has no value; give it one, or remove the line")
    elif not value.isprintable():
        raise InputError(f"{name} holds a line break or another character that cannot be printed")
    elif name == "state" and "://" in value and "@" in value:
        raise InputError(_WHERE_SECRETS_GO)
    elif name in _PATHS:
        value = _beside_file(name, value, folder)
    try:
        option.process_value(context, value)
    except typer.BadParameter as error:
        raise InputError(f"{name}: {error.message}") from None
    return value


def _names(name: str, value: Any) -> list[str]:
    if isinstance(value, str):
        return value.replace(",", " ").split()
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise InputError(f"{name} takes a list of names, like [leaf1, leaf2]")
    return list(value)


def _why_not_one_value(name: str, value: Any) -> str:
    if name in ("snmp", "tls", "etcd_tls"):
        return f"{name} takes a path: {_WHERE_SECRETS_GO}"
    found = "a list" if isinstance(value, list) else "keys of its own"
    return f"{name} takes one value, and not {found}; write it as on the command line"


def _beside_file(name: str, value: str, folder: Path) -> str:
    """A daemon's working folder is arbitrary, so a relative path starts at the file's."""
    from isn_controller.state.sqlite import MEMORY
    from isn_controller.topology.file import shipped

    if name == "state" and ("://" in value or value == MEMORY):
        return value
    path = folder / os.path.expanduser(value)
    if name == "topology" and value in shipped() and not path.is_file():
        return str(shipped()[value])
    return str(path)
