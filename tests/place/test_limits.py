import pytest

from isn_controller.errors import InputError
from isn_tools.hostlists import expand
from isn_tools.place.pool import Pool
from isn_tools.place.running import from_file
from tests.support.fabrics import clos


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("h" + "[1-999999]" * 20, "more than 1,000,000 hosts"),
        ("h" * 300 + "[1-9]", "more than 253 characters"),
    ],
)
def test_a_short_list_cannot_stand_for_a_vast_one(text, cause):
    with pytest.raises(InputError, match=cause):
        expand(text)


def test_the_limit_of_hosts_is_for_a_whole_file(tmp_path):
    (tmp_path / "jobs").write_text("1 h[1-9]\n2 h[1-999999]\n")
    with pytest.raises(InputError, match="jobs:2: more than 1,000,000 hosts"):
        from_file(Pool(clos(leaves=2, spines=1, hosts_per_leaf=2)), tmp_path / "jobs", [])
