import binascii
import struct
import zlib

import numpy as np
import pytest

from isn_controller.allocator.crc import FIELD_BYTES, Crc
from isn_controller.allocator.ports import hash_ports

FIELDS = tuple(FIELD_BYTES)
CASES = {
    "crc-32": (Crc(0x04C11DB7, 0xFFFFFFFF, FIELDS, 32, True, 0xFFFFFFFF), zlib.crc32),
    "ccitt": (Crc(0x1021, 0x1D0F, FIELDS, 16), lambda data: binascii.crc_hqx(data, 0x1D0F)),
}


@pytest.mark.parametrize("field", ["src_port", "dst_port"])
@pytest.mark.parametrize("name", CASES)
def test_every_ports_hash_is_that_of_the_standard_library(name, field):
    crc, reference = CASES[name]
    header = dict(zip(FIELDS, (0x0A000101, 0x0A000207, 17, 50_000, 4791), strict=True))
    packets = (struct.pack("!IIBHH", *(header | {field: p}).values()) for p in range(1 << 16))
    assert hash_ports(crc, header, field, np.arange(1 << 16)).tolist() == list(
        map(reference, packets)
    )
