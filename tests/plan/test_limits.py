"""Flows files and logs are refused past their limits, and take work in proportion below them."""

import pytest

from isn_controller.errors import InputError
from isn_controller.topology import fabric
from isn_tools.cli.sources import read_traffic
from isn_tools.plan import nccl_log
from tests.support.fabrics import clos

FABRIC = clos(leaves=2, spines=2, hosts_per_leaf=2)
COMM = "{}:1:1 [0] NCCL INFO comm 0x1 rank {} nranks 2 commId {:#x} - Init COMPLETE\n"
HALF = "{}:1:1 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] [{}] via NET/IB/0\n"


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


def test_communicators_whose_lines_look_alike_are_not_compared_in_pairs(saved, monkeypatch):
    class Counting(frozenset):
        comparisons = 0

        def __and__(self, other):
            Counting.comparisons += 1
            return super().__and__(other)

    real = nccl_log._Half.communicators
    monkeypatch.setattr(nccl_log._Half, "communicators", lambda half: Counting(real(half)))
    text = ""
    for i in range(200):
        text += COMM.format(f"a{i}", 0, i) + HALF.format(f"a{i}", "send")
        text += COMM.format(f"b{i}", 1, i) + HALF.format(f"b{i}", "receive")
    connections = nccl_log.read_logs([saved(text)]).connections
    assert [(c.src.host, c.dst.host) for c in connections] == [
        (f"a{i}", f"b{i}") for i in range(200)
    ]
    assert Counting.comparisons <= 400


def test_a_process_may_not_log_communicators_without_end(saved):
    with pytest.raises(InputError, match="more than 4,096 lines"):
        nccl_log.read_logs([saved(COMM.format("a", 0, 1) * 5000)])


def test_a_number_of_thousands_of_digits_is_no_connection(saved):
    line = HALF.format("a", "send").replace("Channel 00", "Channel " + "1" * 5000)
    assert not nccl_log.read_logs([saved(line)]).connections
