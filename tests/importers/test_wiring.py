"""Kinds and tiers, with names that say nothing or mislead."""

from collections import Counter

import pytest


def table(pairs):
    used = Counter()
    rows = ["from,to"]
    for pair in pairs.split():
        used.update(nodes := pair.split("/"))
        rows.append(",".join(f"{node}:eth{used[node]}" for node in nodes))
    return "\n".join(rows)


TWO_TIERS = "a/k b/k c/l d/l k/x k/y l/x l/y"
THREE_TIERS = "a/k b/k c/l d/l k/p k/q l/r l/s p/x r/x q/y s/y"


@pytest.mark.parametrize(
    ("pairs", "tiers"),
    [
        (TWO_TIERS, ["k l", "x y"]),
        (THREE_TIERS, ["k l", "p q r s", "x y"]),
        (f"{TWO_TIERS} t/x", ["k l", "x y"]),
        (f"{TWO_TIERS} k/l t/x u/y", ["k l", "x y"]),
        (f"{THREE_TIERS} t/x", ["k l", "p q r s", "x y"]),
        ("a/k b/l k/sw1 k/sw2 l/sw1 l/sw2 leaf9/sw1 leaf9/sw2", ["k l leaf9", "sw1 sw2"]),
        ("a/k b/l c/k c/l k/spine1 l/spine1", ["k l", "spine1"]),
        ("core-db/k agg1/k b/lan1 c/lan1 k/x lan1/x", ["k lan1", "x"]),
        ("a/host-br b/host-br host-br/leaf1", ["host-br", "leaf1"]),
        ("a/spine1 b/spine1 c/spine2 spine1/leaf1 spine2/leaf1", ["spine1 spine2", "leaf1"]),
        ("a/leaf1 b/leaf2 t/spine1 leaf1/spine1 leaf2/spine1", ["leaf1 leaf2", "spine1"]),
        ("a/leaf1 a/leaf2 b/leaf1 b/leaf2 leaf1/spine1 leaf2/spine1", ["leaf1 leaf2", "spine1"]),
    ],
)
def test_switches_and_their_tiers(imported, pairs, tiers):
    fabric = imported(table(pairs)).fabric
    found = {name: fabric.graph.tier[i] for name, i in fabric.switch_index.items()}
    assert found == {name: tier for tier, names in enumerate(tiers, 1) for name in names.split()}


def test_a_host_on_the_spines_has_no_gpus_whatever_the_user_gives(imported):
    found = imported(table(f"{TWO_TIERS} server9/x server9/y"), gpus=4)
    assert [len(found.fabric.gpu_nics(host)) for host in found.hosts] == [4, 4, 4, 4, 0]
    assert "x is tier 2" in found.notes


def test_a_gpus_ports_stay_together_in_whatever_order_simai_lists_them(imported):
    links = "".join(f"{gpu} {leaf} 200Gbps 1us 0\n" for leaf in (2, 3) for gpu in (0, 1))
    fabric = imported(f"4 2 0 2 4 H100\n2 3\n{links}").fabric
    far = [fabric.port_names[link ^ 1] for link in fabric.graph.nic_link]
    ports = [[far[nic] for nic in nics] for nics in fabric.gpu_nics("h0")]
    assert ports == [["s2:1", "s3:1"], ["s2:2", "s3:2"]]
