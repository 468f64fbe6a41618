"""Certificates and limits, on a real daemon."""

import json
import socket
import subprocess
from contextlib import suppress

import grpc
import pytest

from isn.v1 import agent_pb2_grpc, operator_pb2, operator_pb2_grpc
from isn.v1.agent_pb2 import SessionRequest
from isn.v1.flow_pb2 import Intent
from isn_common.channels import open_channel
from isn_common.tls import Credentials
from isn_controller.errors import InputError, UnavailableError
from tests.support.clients import PAIRS, Operator, certificate, session
from tests.support.processes import BIN, ORDINARY_USER, agent, daemon, eventually, run


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    with daemon("leaf-spine-8", "--tls", certificate(folder, "controller", "127.0.0.1")) as process:
        process.folder, process.tls = folder, lambda *name: certificate(folder, *name)
        process.client = lambda *name: Operator(process.address, process.tls(*name))
        process.channel = lambda *name: open_channel(
            grpc, process.address, Credentials.read(process.tls(*name)), False
        )
        yield process


def test_a_client_with_no_certificate_or_a_strangers_is_refused(secured):
    good = Credentials.read(secured.tls("operator", "noc"))
    stranger = Credentials.read(secured.tls("operator", "noc", "other-ca"))
    for own in ((), (stranger.key, stranger.cert)):
        credentials = grpc.ssl_channel_credentials(good.ca, *own)
        with grpc.secure_channel(secured.address, credentials) as channel:
            stub = operator_pb2_grpc.OperatorServiceStub(channel)
            with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
                stub.ListFlows(operator_pb2.ListFlowsRequest(), timeout=10)
    with pytest.raises(UnavailableError, match="--tls"):
        Operator(secured.address).flows()
    for name, cause in ((("switch", "leaf1"), "not host:NAME"), (("host", "h99"), "no host 'h99'")):
        with pytest.raises(InputError, match=cause):
            secured.client(*name).flows()
    done = run("isn", "flows", "--controller", secured.address, "--tls", good.folder)
    assert done.stdout == "No flows.\n"


def test_an_agent_speaks_only_for_its_own_host(secured):
    with secured.channel("host", "h1") as h1, secured.channel("host", "h2") as h2:
        with session(h1, agent="h1/a") as own, session(h2, agent="h1/a") as other:
            response = own(intents=PAIRS[:2])
            assert [assignment.id for assignment in response.assignments] == ["1"]
            assert "host:h1's, which may not speak for h2:eth0" in response.rejections[0].reason
            other(snapshot=True, withdrawn=["1"])
            assert [flow["agent"] for flow in secured.client("host", "h2").flows()] == ["h1/a"]
        with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"), session(h2) as ask:
            ask(addresses=["127.0.0.1", "10.0.1.1"])


def test_only_an_operator_drains_reloads_disables_or_changes_anothers_job(secured):
    h1, h2, operator = (secured.client(*n.split()) for n in ("host h1", "host h2", "operator noc"))
    h1.call("Submit", intents=PAIRS[:1])
    for method, fields in [
        ("Drain", {"target": "spine1"}),
        ("Undrain", {"target": "spine1"}),
        ("Reload", {}),
        ("Disable", {"job": "j"}),
        ("Enable", {}),
        ("Withdraw", {"job": "j"}),
        ("Submit", {"intents": PAIRS[1:2]}),
    ]:
        with pytest.raises(InputError, match="only an operator"):
            h2.call(method, **fields)
    with pytest.raises(InputError, match="may not speak for h2"):
        h1.call("Submit", intents=PAIRS)
    assert operator.call("Withdraw", job="j").flows == 1


def test_the_real_agent_connects_with_its_certificate(secured, tmp_path):
    with agent(secured.address, tmp_path / "agent", "--tls", secured.tls("host", "h3")):
        operator = secured.client("operator", "noc")
        eventually(lambda: any(a.name[:3] == "h3/" for a in operator.call("ListAgents").agents))


def test_a_switch_needs_a_certificate_that_names_it(secured, bridges):
    def present(*name):
        folder = secured.tls(*name)
        bridges.vsctl("set-ssl", f"{folder}/key.pem", f"{folder}/cert.pem", f"{folder}/ca.pem")

    def forwarding():
        return [s.name for s in operator.call("ListSwitches").switches if s.forwarding]

    operator = secured.client("operator", "noc")
    present("switch", "leaf2")
    bridges.connect(secured.openflow, names=["spine1"])
    bridges.connect(f"ssl:{secured.openflow}", names=["leaf1", "leaf2"])
    causes = ("refused a switch", "is for 'switch:leaf2', not 'switch:leaf1'")
    eventually(lambda: all(cause in secured.said() for cause in causes))
    assert eventually(forwarding) == ["leaf2"] and not bridges.rules("leaf1")
    present("switch", "*")
    bridges.connect(f"ssl:{secured.openflow}")
    eventually(operator.forwarding)


def test_malformed_and_oversized_requests_end_only_their_own_call(secured):
    with secured.channel("operator", "noc") as channel, session(channel) as ask:
        ask(intents=PAIRS[:1])
        host, port = secured.address.split(":")
        with socket.create_connection((host, port), 10) as sock, suppress(ConnectionResetError):
            sock.sendall(bytes(range(256)))
            while sock.recv(4096):
                pass
        stream = channel.stream_stream("/isn.v1.AgentService/Session")
        first = SessionRequest(agent="b").SerializeToString()
        crowded = SessionRequest(intents=[Intent()] * 65_537).SerializeToString()
        for requests, cause in [
            ([b"\xff\xff"], None),
            ([first, b"\xff\xff"], None),
            ([bytes(17 << 20)], "larger than max"),
            ([first, crowded], "65,537 intents; the limit is 65,536"),
        ]:
            with pytest.raises(grpc.RpcError, match=cause):
                list(stream(iter(requests), timeout=20))
        with pytest.raises(grpc.RpcError):
            channel.unary_unary("/isn.v1.OperatorService/Submit")(b"\xff\xff", timeout=20)
        assert ask(intents=PAIRS[1:2]).assignments


def test_a_caller_that_floods_is_refused_and_others_are_not(secured):
    with secured.channel("operator", "greedy") as channel:
        ask = operator_pb2_grpc.OperatorServiceStub(channel).ListAgents
        calls = [ask.future(operator_pb2.ListAgentsRequest()) for _ in range(1200)]
        assert {call.details() for call in calls} == {"", "a caller may make 200 calls a second"}
    assert secured.client("operator", "noc").call("ListNics").nics


def test_an_agent_that_never_reads_holds_nobody_up(secured):
    many = [Intent(id=f"{n:0200}", src="h1", dst="h2", src_port=n) for n in range(1, 3000)]

    def churn():
        for turn in range(6):
            yield SessionRequest(agent="deaf", snapshot=True, intents=many[turn % 2 :: 2])

    with secured.channel("host", "h1") as h1, secured.channel("host", "h3") as h3:
        unread = agent_pb2_grpc.AgentServiceStub(h1).Session(churn())
        eventually(secured.client("host", "h3").flows)
        with session(h3) as ask:
            assert ask(intents=PAIRS[2:3]).assignments
        unread.cancel()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--listen 0.0.0.0:0", "give --tls FOLDER, or --insecure"),
        ("--listen :0 --openflow 0.0.0.0:0", "--openflow 0.0.0.0:0 reaches beyond this machine"),
        ("--tls /absent", "/absent/ca.pem: No such file"),
    ],
)
def test_an_unsafe_start_is_refused(options, cause):
    done = run("isn", "controller", "--topology", "leaf-spine-8", *options.split())
    assert done.returncode == 2 and cause in done.stderr


@pytest.mark.root
def test_a_user_cannot_announce_anothers_connection(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("agent")).chmod(0o755)
    script = """import socket, sys
link = socket.socket(socket.AF_UNIX); link.connect(sys.argv[1])
link.sendall(sys.stdin.buffer.read()); print(*link.makefile().readlines(30))"""
    with (
        socket.create_server(("127.0.0.1", 0)) as ours,
        agent("127.0.0.1:1", path := folder / "agent"),
    ):
        port, ends = ours.getsockname()[1], {"src": "h1", "dst": "h5", "dst_port": 9}
        intents = [
            {"id": "taken", "src_port": port, **ends},
            {"id": "stripe", "src_port": 1, "stripe_ports": [port], **ends},
            {"id": "any", **ends},
            {"id": "free", "src_port": port, "protocol": "udp", **ends},
            {"id": "to come", "can_reconnect": True, **ends},
        ]
        text = f'{{"version": 1}}\n{json.dumps({"intents": intents})}\n'
        command = [*ORDINARY_USER, BIN / "python", "-c", script, path]
        reply = subprocess.check_output(command, input=text, text=True, timeout=30)
    rejections = json.loads(reply.splitlines()[1])["rejections"]
    assert [each["id"] for each in rejections] == ["taken", "stripe", "any"]
