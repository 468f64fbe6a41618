"""The bytes that tests send: noise that both ends know, so that the receiver can check each."""

import random
from functools import cache

#: A prime, so that data that slips by any usual size of packet or buffer does not match.
_PERIOD = 1_048_573
MAX_PIECE = 1 << 20


@cache
def _noise() -> bytes:
    return random.Random(0).randbytes(_PERIOD) * 3


def piece(offset: int, size: int) -> memoryview:
    return memoryview(_noise())[offset % _PERIOD :][:size]


def matches(data: bytes | memoryview, offset: int) -> bool:
    return _noise().startswith(data, offset % _PERIOD)
