"""Stored values for leaf-spine-8, sound and damaged."""

import json
import zlib


def packed(record):
    return zlib.compress(json.dumps(record).encode())


_INTENT = {"id": "1", "job": "j", "collective": "c", "header": ["h1:eth0", "h5:eth0", 17, 0, 4791]}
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
}
DAMAGED_ORDERS = {
    "orders/job/j": packed({"owner": "", "intents": [{"id": "1"}]}),
    "orders/drained": b"\0",
    "orders/disabled": packed("job"),
}
