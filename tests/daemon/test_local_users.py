"""Who may give orders to a real daemon that has no TLS."""

import json
import socket
import subprocess

import pytest

from isn.v1 import operator_pb2
from isn_controller.addresses import Address
from isn_controller.api import peers
from tests.support.clients import PAIRS, Operator
from tests.support.processes import BIN, ORDINARY_USER, daemon, run

READS = {"GetStatus", "Explain", "ListAgents", "ListFlows", "ListSwitches", "ListNics"}
READS |= {"ListLinks", "ListNeighbours", "ListHosts", "ListChecks"}
METHODS = operator_pb2.DESCRIPTOR.services_by_name["OperatorService"].methods_by_name
ORDERS = {name for name in METHODS if name not in READS} | {"Conduct"}
#: Makes every call of the API with an empty request, and prints those that are denied.
CALL_ALL = """
import grpc, json, sys
from isn.v1 import acceptance_pb2, agent_pb2, operator_pb2
denied = {}
with grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)]) as channel:
    for module in (acceptance_pb2, agent_pb2, operator_pb2):
        for service in module.DESCRIPTOR.services_by_name.values():
            for method in service.methods:
                call = channel.stream_stream(f"/{service.full_name}/{method.name}")
                try:
                    list(call(iter([] if method.client_streaming else [b""]), timeout=30))
                except grpc.RpcError as error:
                    assert error.code().name not in ("UNAVAILABLE", "UNKNOWN"), error
                    if error.code() is grpc.StatusCode.PERMISSION_DENIED:
                        denied[method.name] = error.details()
print(json.dumps(denied))
"""
THIRD_USER = [word.replace("54321", "54322") for word in ORDINARY_USER]


def denied(address, *prefix):
    command = [*prefix, BIN / "python", "-c", CALL_ALL, address]
    return json.loads(subprocess.check_output(command, timeout=120))


@pytest.mark.slow
@pytest.mark.root
@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_another_user_may_read_and_run_agents_but_give_no_order(host):
    with daemon("leaf-spine-8", "--listen", f"{host}:0") as process:
        operator = Operator(process.address)
        operator.call("Submit", intents=PAIRS)
        refusals = denied(process.address, *ORDINARY_USER)
        assert refusals.keys() == ORDERS
        assert "only from root, and you are user 54321; use sudo" in refusals["Disable"]
        assert not operator.links()["all_disabled"] and len(operator.flows()) == 4
        assert denied(process.address) == {}


@pytest.mark.root
@pytest.mark.slow
def test_root_and_the_daemons_own_user_give_orders():
    # The user shares root's compiled kernels, which Numba takes only from a writable folder.
    rights = [word.replace("+dac_read_search", "+dac_override") for word in ORDINARY_USER]
    with daemon("leaf-spine-8", within=rights) as process:
        assert denied(process.address, *ORDINARY_USER) == {}
        assert denied(process.address) == {}
        assert denied(process.address, *THIRD_USER).keys() == ORDERS


@pytest.mark.root
@pytest.mark.slow
def test_insecure_lets_other_machines_give_orders_and_still_guards_loopback():
    def inside(pid):
        return ["/usr/bin/nsenter", f"--net=/proc/{pid}/ns/net"]

    alone = ["/usr/bin/unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    with (
        daemon("leaf-spine-8", "--listen", "0.0.0.0:0", "--insecure", within=alone) as process,
        subprocess.Popen(
            [*alone, "sh", "-c", "echo; cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as other,
    ):
        other.stdout.readline()
        here, there = inside(process.pid), inside(other.pid)
        for place, command in [
            (here, f"link add near type veth peer name far netns {other.pid}"),
            (here, "address add 10.77.0.1/24 dev near"),
            (there, "address add 10.77.0.2/24 dev far"),
            (here, "link set near up"),
            (there, "link set far up"),
        ]:
            assert run(*place, "ip", *command.split()).returncode == 0
        port = Address.parse(process.address).port
        assert denied(f"10.77.0.1:{port}", *there, *ORDINARY_USER) == {}
        assert denied(f"127.0.0.1:{port}", *here, *ORDINARY_USER).keys() == ORDERS


def test_a_connection_with_no_owner_is_not_taken_for_roots():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        with socket.create_connection(("127.0.0.1", port)) as client:
            source = Address(*client.getsockname())
            assert len(peers.users_at(source, port)) == 1
            with pytest.raises(OSError, match="no socket"):
                peers.users_at(source._replace(host="127.0.0.2"), port)
        with pytest.raises(OSError, match="has closed"):
            peers.users_at(source, port)
