"""Flows files are refused past their limits, and take work in proportion below them."""

import pytest

from isn_controller.errors import InputError
from isn_controller.topology import fabric
from isn_tools.cli.sources import read_traffic
from tests.support.fabrics import clos

FABRIC = clos(leaves=2, spines=2, hosts_per_leaf=2)


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "input").write_text(text)
        return tmp_path / "input"

    return save


@pytest.mark.parametrize("column", ["bytes", "demand", "weight", "src_port", "job", "protocol"])
@pytest.mark.parametrize("filler", [" ", "1"])
def test_a_long_cell_is_refused_in_a_short_message(saved, column, filler):
    cell = f"1{filler * 5000}!" + "x" * 300
    with pytest.raises(InputError, match="input:2: ") as error:
        read_traffic(FABRIC, saved(f"src,dst,{column}\nh1,h2,{cell}"), [], None, "")
    assert len(str(error.value)) < 1000


@pytest.mark.parametrize(
    ("line", "cause"), [("Nodes 4", "given twice"), ("Connections " + "9" * 5000, "not a conn")]
)
def test_a_matrix_states_one_usable_count_of_each_kind(saved, line, cause):
    with pytest.raises(InputError, match=f"input:2: .*{cause}"):
        read_traffic(FABRIC, saved(f"Nodes 4\n{line}\n0->1 size 5\n"), [], None, "")


def test_a_remark_costs_no_search_for_a_similar_host(saved, monkeypatch):
    searches = []
    monkeypatch.setattr(fabric, "suggestion", lambda word, _: searches.append(word) or "")
    flows = read_traffic(FABRIC, saved("src,dst\n#h1,h3\nh1,h2\n"), [], None, "").flows
    assert len(flows) == 1 and not searches
