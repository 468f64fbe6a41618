"""A switch's CRC hash, for many source ports at once.

A CRC is linear in its input's bits. So the hash of a header is that of the header with port 0, XOR
a term that depends on the port alone, and one table of those terms serves every flow.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from isn_controller.allocator.crc import Crc


def hash_ports(
    crc: Crc, header: dict[str, int], field: str, ports: NDArray[np.integer]
) -> NDArray[np.uint32]:
    """Return the header's hash with each of `ports` in `field`."""
    terms = _port_terms(crc._replace(seed=0, xor_out=0), field)
    return np.asarray(terms[ports] ^ np.uint32(crc.of_header(header | {field: 0})))


@lru_cache(maxsize=32)
def _port_terms(crc: Crc, field: str) -> NDArray[np.uint32]:
    terms = np.zeros(1, np.uint32)
    for bit in range(16):
        terms = np.append(terms, terms ^ np.uint32(crc.of_header({field: 1 << bit})))
    return terms
