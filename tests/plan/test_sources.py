"""htsim matrices and layouts."""

from collections import Counter
from pathlib import Path

import pytest

from isn_controller.errors import InputError
from isn_tools.plan.htsim import is_matrix, read_matrix
from isn_tools.plan.layout import read_layout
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


def test_a_layout_gives_rings_pipelines_and_all_to_alls_between_hosts():
    rails = [
        f"h{a}:eth{rail}>h{b}:eth{rail}"
        for a, b in ("12", "21", "34", "43", "13", "31", "24", "42")
        for rail in "01"
    ]
    assert sorted(pairs(read_layout("tp=2, dp=2, pp=2", FABRIC, 1e9))) == sorted(rails)
    experts = read_layout("dp=8:7GB,ep=4:3MB", FABRIC, 1e9)
    assert Counter(flow.size_bytes for flow in experts.flows) == {7e9: 4, 1e6: 16}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dp=9", "needs 9 ranks"),
        ("dp=4,ep=3", "must divide"),
        ("dp=0", "cannot use"),
        ("dp=2", "one host"),
    ],
)
def test_a_bad_layout_gets_its_cause(text, message):
    with pytest.raises(InputError, match=message):
        read_layout(text, FABRIC, 1e9)
