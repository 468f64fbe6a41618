"""A switch's CRC hash. Topologies hold these, so this module loads without NumPy."""

from typing import NamedTuple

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
