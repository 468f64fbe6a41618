"""The order in which source ports are tried."""

import zlib

import numpy as np

from isn_controller.allocator.ports import Ports
from isn_controller.topology.headers import FIRST_STEERED_PORT, Header

#: Linux hands out lower ports by itself, so these come first.
_FIRST_PREFERRED_PORT = 61_000
# Shuffled, so that the first few already tell a fit about every bit.
_RANDOM = np.random.default_rng(0)
_PREFERRED = _RANDOM.permutation(np.arange(_FIRST_PREFERRED_PORT, 1 << 16))
_OTHERS = _RANDOM.permutation(np.arange(FIRST_STEERED_PORT, _FIRST_PREFERRED_PORT))


def candidates(header: Header) -> Ports:
    """Return the ports in an order that is the same each time, so that past answers serve again."""
    turn = zlib.crc32(repr(tuple(map(int, header._replace(src_port=0)))).encode())
    first = turn % len(_PREFERRED)
    return np.concatenate([_PREFERRED[first:], _PREFERRED[:first], _OTHERS])
