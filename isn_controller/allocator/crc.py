"""A switch's CRC hash, for many source ports at once.

A CRC is linear in its input's bits. So the hash of a header is that of the header with source port
0, XOR a term that depends on the port alone, and one table of those terms serves every flow.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

#: The bytes of each field, which is hashed in network order.
FIELD_BYTES = {"src_ip": 4, "dst_ip": 4, "protocol": 1, "src_port": 2, "dst_port": 2}


class Crc(NamedTuple):
    """In the terms of the usual CRC catalogues, where `seed` is called init."""

    polynomial: int
    seed: int
    fields: tuple[str, ...]
    width: int
    reflected: bool = False
    xor_out: int = 0

    def of_bytes(self, data: bytes) -> int:
        value, top, mask = self.seed, self.width - 1, (1 << self.width) - 1
        for byte in data:
            for bit in range(8) if self.reflected else range(7, -1, -1):
                carry = (value >> top ^ byte >> bit) & 1
                value = (value << 1 & mask) ^ (self.polynomial * carry)
        if self.reflected:
            value = int(f"{value:0{self.width}b}"[::-1], 2)
        return value ^ self.xor_out

    def of_header(self, header: dict[str, int]) -> int:
        parts = (header.get(name, 0).to_bytes(FIELD_BYTES[name], "big") for name in self.fields)
        return self.of_bytes(b"".join(parts))

    def of_ports(
        self, header: dict[str, int], field: str, ports: NDArray[np.integer]
    ) -> NDArray[np.uint32]:
        """Return the header's hash with each of `ports` in `field`."""
        terms = _port_terms(self._replace(seed=0, xor_out=0), field)
        return np.asarray(terms[ports] ^ np.uint32(self.of_header(header | {field: 0})))


@lru_cache(maxsize=32)
def _port_terms(crc: Crc, field: str) -> NDArray[np.uint32]:
    terms = np.zeros(1, np.uint32)
    for bit in range(16):
        terms = np.append(terms, terms ^ np.uint32(crc.of_header({field: 1 << bit})))
    return terms
