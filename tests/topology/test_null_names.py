import pytest

from isn_controller.topology import located_yaml
from isn_controller.topology.file import load_topology

FABRIC = """\
version: 1
name: null
switches: [{name: NULL, dpid: null}]
hosts: [{name: WORD, nics: [{name: Null, ip: 10.0.0.1, rdma: null}]}]
links: [{endpoints: ["WORD:Null", "NULL:1"], rate: 1G}]
"""


@pytest.mark.parametrize("word", ["null", "no", "007"])
def test_a_name_means_what_it_says(tmp_path, word):
    path = tmp_path / "f.yaml"
    path.write_text(FABRIC.replace("WORD", word))
    topology = load_topology(str(path))
    (host,) = topology.hosts
    assert (topology.name, topology.switches[0].name) == ("f", "NULL")
    assert (host.name, host.nics[0].name, host.nics[0].rdma or None) == (word, "Null", None)


def test_null_may_be_a_key(tmp_path):
    path = tmp_path / "f.yaml"
    path.write_text("nodes: {null: {kind: null}}\nends: [{node: null}, {name: ~}, null]")
    expected = {"nodes": {"null": {}}, "ends": [{"node": "null"}, {}, None]}
    assert located_yaml.load(path) == expected
