"""A switch's CRC hash, for many source ports at once.

A CRC is linear in its input's bits. So the hash of a header is that of the header with port 0, XOR
a term that depends on the port alone, and one table of those terms serves every flow.
"""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from isn_controller.allocator.crc import Crc

Ports = NDArray[np.integer]


def xor_table(terms: Iterable[int]) -> NDArray[np.int64]:
    """Return, for every number, the XOR of the terms of its set bits."""
    table = np.zeros(1, np.int64)
    for term in terms:
        table = np.append(table, table ^ term)
    return table


def hash_ports(crc: Crc, header: dict[str, int], field: str, ports: Ports) -> NDArray[np.int64]:
    """Return the header's hash with each of `ports` in `field`."""
    terms = _port_terms(crc._replace(seed=0, xor_out=0), field)
    return np.asarray(terms[ports] ^ crc.of_header(header | {field: 0}))


@lru_cache(maxsize=32)
def _port_terms(crc: Crc, field: str) -> NDArray[np.int64]:
    return xor_table(crc.of_header({field: 1 << bit}) for bit in range(16))
