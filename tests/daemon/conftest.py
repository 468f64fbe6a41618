import pytest

from tests.support.bridges import Bridges


@pytest.fixture
def bridges(tmp_path_factory):
    with Bridges(tmp_path_factory.mktemp("ovs"), "leaf-spine-8") as bridges:
        yield bridges
