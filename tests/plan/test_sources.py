"""htsim matrices."""

from pathlib import Path

import pytest

from isn_controller.errors import InputError
from isn_tools.plan.htsim import is_matrix, read_matrix
from tests.support.fabrics import clos

FABRIC = clos(leaves=4, spines=2, hosts_per_leaf=2, rails=2)


def pairs(traffic):
    return [f"{FABRIC.nics[flow.src]}>{FABRIC.nics[flow.dst]}" for flow in traffic.flows]


MATRIX = "Nodes 4\nConnections 2\nTriggers 1\n0->3 id 1 start 0 size 2000\n"
MATRIX += "2->1 id 2 trigger 1 size 10\ntrigger id 1 oneshot\n"


def test_a_matrix_is_laid_over_the_hosts_in_order():
    traffic = read_matrix(Path("m.cm"), MATRIX, FABRIC)
    assert is_matrix(MATRIX) and not is_matrix("src,dst\n")
    assert pairs(traffic) == ["h1:eth0>h4:eth0", "h3:eth0>h2:eth0"]
    assert [flow.size_bytes for flow in traffic.flows] == [
        2000,
        10,
    ] and "triggers" in traffic.notes[-1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Nodes 4", "Nodes 99", ":1: the matrix has 99 nodes"),
        ("0->3", "0->4", ":4: node 4 is not among the 4"),
        ("size 10", "size -1", ":5: size '-1'"),
        ("Connections 2", "Connections 3", ": it announces 3 connections, and has 2"),
    ],
)
def test_a_bad_matrix_gets_its_cause(old, new, message):
    with pytest.raises(InputError, match=message):
        read_matrix(Path("m.cm"), MATRIX.replace(old, new), FABRIC)
