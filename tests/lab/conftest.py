import pytest

from tests.lab.flows import lab_with_sink


@pytest.fixture(scope="session")
def leaf_spine(tmp_path_factory):
    """One lab for all tests that leave it as they found it."""
    with lab_with_sink(tmp_path_factory.mktemp("lab"), "leaf-spine-8") as lab:
        yield lab
