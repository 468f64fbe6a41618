import json
from ipaddress import IPv4Network
from types import SimpleNamespace

import pytest

from isn_controller.topology.fabric import Fabric
from isn_controller.topology.file import dump_topology, load_topology
from isn_tools.importers.assembly import assemble
from isn_tools.importers.cabling import Choices
from isn_tools.importers.formats import read_files


@pytest.fixture
def imported(tmp_path):
    """Import files by name. A topology with hosts is saved and read again, as a user's is."""

    def imported(files, gpus=None):
        files = files if isinstance(files, dict) else {"in": files}
        arguments = []
        for argument, content in files.items():
            node, equals, name = argument.rpartition("=")
            path = tmp_path / name
            path.parent.mkdir(exist_ok=True)
            path.write_text(content if isinstance(content, str) else json.dumps(content))
            arguments.append(f"{node}{equals}{path}")
        choices = Choices(IPv4Network("10.0.0.0/8"))
        topology, notes = assemble("in", read_files(arguments), choices, gpus)
        fabric = None
        if topology.hosts:
            (tmp_path / "out.yaml").write_text(dump_topology(topology))
            topology = load_topology(str(tmp_path / "out.yaml"))
            fabric = Fabric(topology)
        links = {" ".join(sorted(map(str, link[:2]))): link for link in topology.links}
        return SimpleNamespace(
            topology=topology,
            fabric=fabric,
            links=links,
            cables=set(links),
            hosts=[host.name for host in topology.hosts],
            ips={f"{h.name}:{nic.name}": nic.ip for h in topology.hosts for nic in h.nics},
            notes="\n".join(notes),
        )

    return imported
