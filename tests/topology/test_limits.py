"""Small files that would cost as much as huge ones are refused, or take little work."""

import pytest

from isn_controller.errors import InputError, suggestion
from isn_controller.topology import file
from isn_controller.topology.clos import Clos
from isn_controller.topology.inventory import inventory_of
from isn_tools.cli import importing
from isn_tools.cli.topology import generate
from isn_tools.profile.file import load_profile

SHAPE = "leaves: 32, spines: 2, hosts_per_leaf: 32, rate: 400G"
NESTED = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(6))
LONG_TEXT = f"a: &a {'x' * 100_000}\nb: [{'*a,' * 1000}]\n"
DEEP = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(40))


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "input").write_text(text)
        return tmp_path / "input"

    return save


def load_topology(path):
    return file.load_topology(str(path))


def import_topology(path):
    importing.import_topology([str(path)])


@pytest.mark.parametrize("read", [load_topology, load_profile, import_topology])
@pytest.mark.parametrize(
    ("text", "cause"),
    [(NESTED, "aliases expand"), (LONG_TEXT, "aliases expand"), (DEEP, "nested more than")],
    ids=["nested", "long text", "deep"],
)
def test_aliases_cannot_make_a_small_file_large(saved, read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(saved(f"topology:\n{text}"))


def test_a_large_file_may_share_its_hosts_inventory_by_an_alias(saved):
    shared = ", ".join(f"key{i}: value" for i in range(60))
    lines = ["version: 1", "switches: [{name: s}]", "hosts:"]
    for i in range(2000):
        merged = "*all" if i else f"&all {{{shared}}}"
        nic = f"{{name: e, ip: 10.0.{i // 256}.{i % 256}}}"
        lines.append(f"- {{<<: {merged}, name: h{i}, nics: [{nic}]}}")
    lines.append("links: [{endpoints: ['h0:e', 's:1'], rate: 1G}]")
    assert len(load_topology(saved("\n".join(lines))).hosts[-1].inventory) == 60


def test_only_the_first_mistakes_are_explained(saved, monkeypatch):
    explained = []
    monkeypatch.setattr(file, "explain", lambda error: explained.append(error) or error["msg"])
    host = "&h {name: h, nics: [&n {x: 1}" + ", *n" * 50 + "]}"
    with pytest.raises(InputError, match="and more"):
        load_topology(saved(f"version: 1\nhosts:\n- {host}\n" + "- *h\n" * 50))
    assert len(explained) == file.MAX_REPORTED + 1


def test_mistakes_in_several_entries_are_reported_together(saved):
    with pytest.raises(InputError, match=r":3: dpid 'x'.*\n.*:5: tier"):
        load_topology(
            saved("version: 1\nswitches:\n- {name: a, dpid: x}\n- {name: b}\n- {name: c, tier: 9}")
        )


def test_a_message_does_not_repeat_a_huge_value(saved):
    with pytest.raises(InputError, match="is not a usable name") as error:
        load_topology(saved(f"version: 1\nswitches: [{{name: {'x' * 100_000}}}]"))
    assert len(str(error.value)) < 1000


def test_a_name_is_still_suggested_among_thousands():
    names = [f"gpu-{i:04}" for i in range(5000)]
    assert suggestion("gpu_4321", names) == "; did you mean gpu-4321?"


@pytest.mark.parametrize(
    ("counts", "what"),
    [
        ({"spines": 600_000}, "links"),
        ({"parallel": 200_000}, "links"),
        ({"cores": 2_000_000}, "links|less than"),
        ({"hosts_per_leaf": 200_000}, "NICs"),
        ({"leaves": 70_000, "rails": 70_000, "hosts_per_leaf": 1}, "switches"),
        ({"pods": 20_000, "cores": 4}, "switches"),
    ],
)
def test_a_clos_block_is_limited_by_every_key(saved, counts, what):
    counts = {"leaves": 2, "spines": 4, "hosts_per_leaf": 4} | counts
    with pytest.raises(InputError, match=what):
        load_topology(saved(f"version: 1\nclos: {counts | {'rate': '1G'}}"))
    with pytest.raises(InputError, match=what):
        generate(**counts)


def test_the_limits_hold_131072_gpus_with_two_ports_each():
    shape = Clos(pods=64, leaves=64, spines=64, hosts_per_leaf=64, cores=4096, rails=16, rate="1G")
    assert shape.pods * shape.leaves * shape.hosts_per_leaf == 2 * 131_072


def test_an_inventory_is_not_multiplied_by_the_hosts(saved):
    with pytest.raises(InputError, match="characters of inventory"):
        load_topology(saved(f"version: 1\nclos: {{{SHAPE}, inventory: {{a: {'x' * 100_000}}}}}"))
    topology = load_topology(saved(f"version: 1\nclos: {{{SHAPE}, inventory: {{model: [a, b]}}}}"))
    with pytest.raises(InputError, match="model takes one value"):
        inventory_of(topology.hosts[0])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("3 1 2000000\n2\n", ":1: more than 1,048,576 links"),
        ("SwitchName=s Nodes=a\n" + " " * 1_000_001 + "#", ":2: longer than the limit"),
        ("SwitchName=s Nodes=a" + "\n" * 4_000_001 + "#", "more than 4,000,000 lines"),
    ],
    ids=["links", "line", "lines"],
)
def test_imports_are_limited(saved, text, cause):
    with pytest.raises(InputError, match=cause):
        import_topology(saved(text))
