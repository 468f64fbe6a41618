"""The local protocol between ranks and their agent: a JSON object a line, on a Unix socket.

Each side opens with `{"version": 1}`. docs/api.md lists the other keys.
"""

import json
from typing import Any

VERSION = 1
DEFAULT_SOCKET = "/run/isn/agent.sock"
MAX_LINE_BYTES = 4 << 20
#: Entries in one message, few enough to fit a line however long their names.
MAX_ENTRIES = 512

Message = dict[str, Any]


def encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"
