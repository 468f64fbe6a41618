"""Stored values for leaf-spine-8, sound and damaged."""

import json
import struct
import zlib
from base64 import b64encode

from isn_controller.state import version_1


def packed(record):
    return zlib.compress(json.dumps(record).encode())


def _numbers(layout, *values):
    return b64encode(struct.pack(f"<{layout}", *values)).decode()


def _job(name, **columns):
    return packed({"owner": "", "columns": _COLUMNS | {"job": name} | columns})


def _page(**columns):
    return packed(_PAGE | {"columns": _PAGE["columns"] | columns})


_INTENT = {"id": "1", "job": "j", "collective": "c", "header": ["h1:eth0", "h5:eth0", 17, 0, 4791]}
_COLUMNS = version_1.job({"owner": "", "intents": [_INTENT]})["columns"]
_PAGE = {
    "agent": "a",
    "id": "2",
    "slot": _numbers("B", 1),
    "path": "h1:eth0\nleaf1:7\nspine3:2\nleaf2:1",
    "columns": _COLUMNS | {"id": "2"},
    "given_port": _numbers("H", 0),
    "steered": "",
}
#: The records of version 2 from which the damaged ones are made.
SOUND_COLUMNS = {"rows/1": _page(), "orders/job/k": _job("k", dst="h6:eth0")}
SOUND_ORDERS = {
    "orders/drained": packed(["spine1"]),
    "orders/job/j": packed({"owner": "", "intents": [_INTENT]}),
}
DAMAGED_PLANS = {
    "flows/compression": b"\0",
    "flows/json": zlib.compress(b"[{"),
    "flows/depth": zlib.compress(b"[" * 100_000),
    "flows/list": packed({"id": "1"}),
    "flows/header": packed([_INTENT | {"header": ["h1:eth0"]}]),
    "flows/port": packed([_INTENT | {"steered": [[1, "x"]]}]),
    "flows/weight": packed([_INTENT | {"weight": None}]),
    # This would take the sound order's intent with it.
    "flows/\0j": packed([{"id": "1", "weight": -1}]),
    "links": packed([["leaf1:5", "spine1:1", "no such cause"]]),
    # Version 2.
    "rows/0": packed(_PAGE | {"slot": _numbers("B", 0)}),
    "rows/2": b"\0",
    "rows/3": packed([_PAGE]),
    "rows/4": packed(_PAGE | {"slot": _numbers("B", 128)}),
    "rows/5": packed(_PAGE | {"slot": "A"}),
    "rows/6": packed(_PAGE | {"agent": "a\nb"}),
    "rows/7": packed(_PAGE | {"path": None}),
    "rows/8": packed(_PAGE | {"steered": "1000"}),
    "rows/9": packed(_PAGE | {"steered": "1000 65536"}),
    "rows/10": packed({name: _PAGE[name] for name in ("agent", "id", "slot", "path")}),
    "rows/11": _page(id="3"),
    "rows/12": _page(weight=_numbers("d", float("nan"))),
    "rows/13": _page(transport=_numbers("3H", 99, 0, 4791)),
    "rows/14": _page(stripe_ports="x"),
    "rows/01": _page(),
    "rows/-1": _page(),
    "rows/x": _page(),
    f"rows/{10**12}": _page(),
    f"rows/{10**30}": _page(),
}
DAMAGED_ORDERS = {
    "orders/job/j": packed({"owner": "", "intents": [{"id": "1"}]}),
    "orders/drained": b"\0",
    "orders/disabled": packed("job"),
    # Version 2.
    "orders/job/length": _job("length", src="h1:eth0\nh2:eth0"),
    "orders/job/weight": _job("weight", weight=_numbers("d", -1)),
    "orders/job/bytes": _job("bytes", transport=_numbers("B", 17)),
    "orders/job/owner": packed({"columns": _COLUMNS}),
}
