"""The bytes here were exchanged with Linux 6.1, for a Soft-RoCE queue pair of `ib_write_bw`."""

from isn_agent.rdma import netlink
from isn_agent.rdma.netlink import Address, Reading
from isn_common.netlink import attributes
from tests.support.verbs import kernel

FOUND = bytes.fromhex(
    "740000000a14000000000000c900000008000100000000000900020072786530000000000800030001000000"
    "080015001100000008003c000100000008001c00c7000000080016001100000008001700ae6e400008001800"
    "0f104000050019000000000005001a000200000005001b0003000000"
)
NOT_FOUND = bytes.fromhex(
    "3c0000000200000000000000c9000000feffffff"
    "280000000a1401000000000000000000080001000000000008000300010000000800150063000000"
)


def test_the_kernels_answers_are_read():
    assert netlink._parse(FOUND) == Reading(3, 0x40100F, 0x406EAE, thread=199)
    assert netlink._parse(NOT_FOUND) is None
    assert NOT_FOUND.endswith(netlink._request(Address(0, 1, 99)))


def test_the_model_of_the_kernel_has_its_layout():
    def layout(answer):
        found = attributes(answer, 16, len(answer))
        return [(kind, len(value)) for kind, value in found.items()]

    assert layout(kernel.reply(17)) == layout(FOUND)
