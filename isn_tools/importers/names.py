"""Other tools' names, as a topology file can hold them."""

import re
from collections.abc import Callable
from contextlib import suppress

from isn_controller.errors import InputError
from isn_controller.topology import schema


def _usable(text: str, also: str, most: int, check: Callable[[str], str]) -> str:
    with suppress(InputError):
        return check(text)
    return re.sub(rf"[^\w{also}]+", "_", text, flags=re.ASCII).lstrip("./:-")[:most] or "_"


def usable_port_name(text: str) -> str:
    return _usable(text, r"./:\-", 60, schema.port_name)


def usable_node_name(text: str) -> str:
    return _usable(text, r".\-", 200, schema.node_name)[:200]
