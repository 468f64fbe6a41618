from pathlib import Path

import pytest

from isn_controller.errors import InputError
from isn_tools.plan.htsim import read_matrix
from tests.support.fabrics import clos

FABRIC = clos(leaves=2, spines=2, hosts_per_leaf=2)


def sizes(*lines):
    text = "\n".join(["Nodes 4", f"Connections {len(lines)}", *lines])
    return [flow.size_bytes for flow in read_matrix(Path("m.cm"), text, FABRIC).flows]


@pytest.mark.parametrize("fields", ["msg start 0 size {}", "size {} msg", "msg 2 size {} addon"])
def test_messages_of_one_connection_add_up(fields):
    lines = [f"0->3 id {name} {fields.format(size)}" for name, size in ((1, 90), (2, 5), (1, 70))]
    assert sizes(*lines) == [160, 5]


def test_other_lines_are_connections_of_their_own():
    assert sizes("0->3 id 1 size 90", "0->3 id 1 size 70") == [90, 70]


@pytest.mark.parametrize("fields", ["size", "size big", "size 1 000", "size 2MB"])
def test_a_broken_size_is_refused(fields):
    with pytest.raises(InputError, match=r"m\.cm:3: "):
        sizes(f"0->3 start 0 {fields}")
