import shutil
import tempfile
from pathlib import Path

import pytest

from tests.support import verbs


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    return verbs.build(tmp_path_factory.mktemp("verbs"))


@pytest.fixture
def bare_host(programs):
    """With no agent. Its folder has a short path, and is open to other users."""
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    with verbs.Host(folder, programs) as host:
        host.said = str
        host.callback(shutil.rmtree, folder)
        yield host
        assert "Traceback" not in host.said(), host.said()


@pytest.fixture
def host(bare_host):
    bare_host.start_agent()
    return bare_host
