"""A verbs program, the real shim and a real agent. The NIC and the controller are stand-ins."""

import json
import socket
import subprocess

import pytest

from isn.v1 import agent_pb2, flow_pb2
from isn_agent.rdma.ports import source_port
from tests.support.processes import ORDINARY_USER, eventually
from tests.support.verbs import AGENT, ERROR, INIT, PEER, RESET, RTR, RTS


def intents(host, count):
    """Return them by number, which starts at 17, once there are so many."""
    eventually(lambda: len(host.controller.intents) == count)
    return host.controller.by_number()


@pytest.mark.parametrize("program", ["linked", "opened"])
def test_a_group_takes_its_offers_with_one_request(host, program):
    rank = host.start_rank(program)
    assert rank.connect(4) == [1, 2, 3, 4]
    [request] = host.controller.requests
    assert (request.job, request.src, request.dst) == ("train", "10.0.1.1", "10.0.2.1")
    assert (request.count, request.ordinal, request.number, request.peer_number) == (4, 0, 17, 5017)
    assert request.age_seconds > 0
    intent = intents(host, 4)[18]
    assert intent == flow_pb2.Intent(
        id=intent.id,
        job="train",
        src="10.0.1.1",
        dst="10.0.2.1",
        protocol="PROTOCOL_UDP",
        src_port=49154,
        dst_port=4791,
        ack_ratio=0,
        can_pin=True,
        can_pace=False,
        nic_share=0.001,
        queue_pair={"number": 18, "peer_number": 5018, "turn": 7},
    )
    assert host.controller.idle[intent.id]
    assert rank.do("destroy", 0) == [0]
    assert sorted(intents(host, 3)) == [18, 19, 20]
    assert rank.finish() == ""
    intents(host, 0)


def test_ranks_agree_on_sites_and_receivers_stop_asking(host):
    controller = host.controller
    for rank in (host.start_rank(), host.start_rank()):
        controller.on_request = controller.offer
        assert rank.connect() != [0]
        controller.on_request = lambda request: controller.offer(request, receives=True)
        rank.do("create", 2, 0)
        assert rank.do("accept", 1, PEER) + rank.do("accept", 2, "::ffff:10.0.2.2") == [0, 0]
    sites = [request.site for request in controller.requests]
    assert sites[:2] == sites[2:]
    assert sites[0] != sites[1]
    assert intents(host, 6)[19].queue_pair.why_not_steered == "it only receives"


def test_each_device_has_its_own_groups(host):
    rank = host.start_rank()
    rank.do("create", 2, 0)
    rank.do("create", 3, 1)
    assert rank.do("connect", 0, 5, PEER, 0) == [1, 2, 3, 4, 5]
    asked = [(request.src, request.count, request.ordinal) for request in host.controller.requests]
    assert asked == [("10.0.1.1", 2, 0), ("10.0.1.2", 3, 0)]


def test_threads_wait_side_by_side(host):
    controller = host.controller

    def offer_when_all_have_asked(_):
        if len(controller.requests) == 8:
            for request in controller.requests:
                controller.offer(request, flow_label=100 + int(request.dst.split(".")[3]))

    controller.on_request = offer_when_all_have_asked
    rank = host.start_rank()
    rank.do("create", 8, 0)
    assert rank.do("threads", 8) == list(range(100, 108))


def test_a_forked_child_has_its_own_queue_pairs(host):
    rank = host.start_rank()
    assert rank.connect() == [1]
    assert rank.do("fork", PEER) == [2, 0]
    assert rank.connect(first=1, gid="::ffff:10.0.2.2") == [3]
    ports = lambda: sorted(i.src_port for i in list(host.controller.intents.values()))  # noqa: E731
    eventually(lambda: ports() == [49153, 49155])


def test_a_queue_pair_that_is_reset_connects_afresh(host):
    rank = host.start_rank()
    rank.connect()
    intents(host, 1)
    rank.do("modify", 0, RESET)
    intents(host, 0)
    rank.do("modify", 0, INIT)
    assert rank.do("connect", 0, 1, "::ffff:10.0.2.9", 0) == [2]
    assert intents(host, 1)[17].dst == "10.0.2.9"


def test_observed_but_not_steered(host):
    hashed = source_port(0, 17, 5017)
    cases = [
        ("mlx5_core", {}, 7, 49159, True, "the program set its own flow label"),
        ("mlx5_core", {"REFUSE_LABEL": "1"}, 0, hashed, True, "the driver refused"),
        ("mlx5_core", {"ISN_ENFORCE": "none"}, 0, hashed, False, "ISN_ENFORCE"),
        ("mlx5_core", {"ISN_ENFORCE": "all"}, 0, hashed, False, "ISN_ENFORCE is 'all'"),
        ("mlx5_core", {"ISN_PATHS": "pin"}, 0, hashed, True, "ISN_PATHS"),
        ("bnxt_en", {"OWN_PORT": "50001"}, 0, 50001, True, "driver bnxt_en"),
        ("bnxt_en", {}, 0, 0, True, "driver bnxt_en"),
        ("bnxt_en", {}, 50001, 0, True, "the program set its own flow label"),
        ("qede", {}, 0, 0, True, "driver qede"),
    ]
    for driver, variables, label, port, can_pin, why in cases:
        host.set_device(0, driver)
        rank = host.start_rank(**variables)
        assert rank.connect(label=label) == [label]
        intent = intents(host, 1)[17]
        assert (intent.src_port, intent.can_pin, intent.queue_pair.turn) == (port, can_pin, 0)
        assert why in intent.queue_pair.why_not_steered
        rank.finish()
        intents(host, 0)
    assert len(host.controller.requests) == 1


def test_left_alone_with_the_reason_in_the_log(host):
    cases = [
        ({"link": "InfiniBand", "kind": "IB/RoCE v1"}, PEER, "it is on InfiniBand"),
        ({"kind": "IB/RoCE v1"}, PEER, "RoCEv1"),
        ({"kind": ""}, PEER, "cannot read its GID"),
        ({"gid": "fe80:0000:0000:0000:0000:0000:0000:0001"}, "fe80::2", "not an IPv4 address"),
        ({}, "::ffff:10.0.1.1", "loops back"),
    ]
    for device, gid, why in cases:
        host.set_device(0, **device)
        rank = host.start_rank(ISN_SHIM_DEBUG="1")
        assert rank.connect(gid=gid) == [0]
        assert why in rank.finish()
        eventually(lambda why=why: why in host.said())
    assert not host.controller.requests
    assert not host.controller.idle


def test_a_nic_outside_the_fabric(host):
    controller = host.controller
    controller.on_request = lambda request: controller.offer(request, reason="no such\nNIC")
    assert host.start_rank().connect() == [0]
    intent = intents(host, 1)[17]
    assert intent.queue_pair.why_not_steered == "no such NIC"
    controller.send(rejections=[agent_pb2.Rejection(id=intent.id, reason="not in the topology")])
    intents(host, 0)
    assert "not in the topology" in host.said()


def test_the_programs_own_failure_is_passed_on(host):
    assert host.start_rank(REFUSE_ALL="1").connect() == [-1]
    assert host.start_rank().connect() == [2]
    assert intents(host, 1)[17].src_port == 49154


def test_samples_drive_activity_and_shares(host):
    host.set_device(0, "rxe")
    host.set_kernel({17: {"pps": 300_000}, 18: {"pps": 100_000}, 19: {"received_pps": 5000}})
    host.start_rank().connect(3)
    ids = [intent.id for _, intent in sorted(intents(host, 3).items())]
    controller = host.controller
    eventually(lambda: [controller.intents[i].nic_share for i in ids] == [1, 0.25, 0.001])
    assert [controller.idle[i] for i in ids] == [False, False, True]

    def rates():
        samples = [controller.samples.get(i) for i in ids]
        return all(samples) and [samples[0].sent_pps, samples[2].received_pps]

    eventually(lambda: rates() == pytest.approx([300_000, 5000], rel=0.05))
    receiver = controller.samples[ids[2]]
    assert (receiver.path_mtu, receiver.send_psn, receiver.sent_pps) == (4096, 1000, 0)
    assert not receiver.HasField("seconds_since_sent")

    host.set_kernel({17: {"state": ERROR}})
    eventually(lambda: controller.samples[ids[0]].HasField("seconds_since_failed"))
    assert controller.idle[ids[0]]


def test_credits_do_not_count_as_a_full_nic(host):
    host.set_device(0, "rxe")
    host.set_kernel({17: {"pps": 10_000, "received_pps": 640_000}})
    host.start_rank().connect()
    flow_id = intents(host, 1)[17].id
    eventually(lambda: host.controller.intents[flow_id].nic_share == 1 / 64)


def test_one_with_a_single_path_is_given_no_false_reason(host):
    host.controller.on_request = lambda request: host.controller.offer(
        request, src_port=0, flow_label=0
    )
    assert host.start_rank().connect() == [0]
    assert intents(host, 1)[17].queue_pair.why_not_steered == ""


def test_one_that_never_gets_ready_to_send_sends_nothing(host):
    host.set_kernel({17: {"state": RTR, "pps": 1000}})
    host.start_rank().connect()
    flow_id = intents(host, 1)[17].id
    samples = lambda: host.controller.samples.get(flow_id)  # noqa: E731
    eventually(lambda: samples() and samples().HasField("sent_pps"))
    assert samples().sent_pps == 0
    assert host.controller.idle[flow_id]


def test_a_nic_whose_psns_stand_still_is_unknown_and_not_idle(host):
    host.set_device(0, "ice")
    host.set_kernel({"*": {}})
    host.start_rank().connect(2)
    flow_id = intents(host, 2)[17].id
    samples = lambda: host.controller.samples.get(flow_id)  # noqa: E731
    eventually(lambda: samples() and samples().HasField("seconds_since_sample"))
    assert not samples().HasField("sent_pps")
    assert not host.controller.idle[flow_id]
    eventually(lambda: host.controller.intents[flow_id].nic_share == 0.5)


def test_run_reports_how_each_queue_pair_ended(bare_host):
    host = bare_host
    within = [*AGENT, "run", "--job", "llama 3", "--"]
    rank = host.start_rank(within=within, LD_PRELOAD=None, ISN_AGENT=None)
    assert rank.connect(4) == [1, 2, 3, 4]
    assert rank.connect(first=4, device=1) == [5]
    ids = [intent.id for _, intent in sorted(intents(host, 5).items())]
    assert host.controller.intents[ids[0]].job == "llama 3"
    for index in (0, 1, 2, 4):
        rank.do("happen", index, ERROR, 2000 + index, 0)
    rank.do("happen", 3, RTS, 1000, 0)
    rank.do("destroy", 0)
    rank.do("modify", 1, RESET)
    rank.do("modify", 3, ERROR)
    rank.do("close", 1)
    assert rank.finish() == ""
    eventually(lambda: host.controller.last_evidence.last)
    assert not host.controller.intents
    samples = [host.controller.samples[flow_id] for flow_id in ids]
    assert [sample.send_psn for sample in samples] == [2000, 2001, 2002, 1000, 2004]
    assert all(sample.ended for sample in samples)
    for field in ("seconds_since_failed", "seconds_since_sent"):
        assert [sample.HasField(field) for sample in samples] == [True, True, True, False, True]


def test_run_observes_when_nothing_may_be_enforced(bare_host):
    within = [*AGENT, "run", "--"]
    rank = bare_host.start_rank(within=within, LD_PRELOAD=None, ISN_ENFORCE="none")
    assert rank.connect() == [0]
    assert not intents(bare_host, 1)[17].can_pin
    assert rank.finish() == ""


def test_run_without_roce_preloads_nothing(bare_host):
    for index in (0, 1):
        bare_host.set_device(index, link="InfiniBand")
    command = [*AGENT, "run", "--", "env"]
    assert b"LD_PRELOAD" not in subprocess.check_output(command, env=bare_host.environment)


def steer(host, intent, port, state="STATE_CONFIRMED"):
    assignment = {"id": intent.id, "mechanism": "MECHANISM_STEER", "state": state}
    host.controller.send(assignments=[assignment | {"stripes": [{"src_port": port}]}])


def test_moving_a_running_queue_pair(host):
    provider = {"LD_PRELOAD": f"{host.socket.parent}/libisn_verbs.so:{host.programs}/libmlx5.so.1"}
    provider["LD_LIBRARY_PATH"] = str(host.programs)
    unmoved = host.start_rank(**provider)
    unmoved.connect()
    assert not intents(host, 1)[17].can_reconnect
    unmoved.finish()
    intents(host, 0)

    rank = host.start_rank(ISN_ROCE_MOVE="1", **provider)
    rank.connect(2)
    before = intents(host, 2)
    assert before[18].can_reconnect
    steer(host, before[17], 60000, "STATE_PLANNED")
    steer(host, before[18], 60001)
    eventually(lambda: host.controller.by_number()[18].src_port == 60001)
    assert rank.do("port", 0) + rank.do("port", 1) == [0, 60001]

    host.agent.kill()
    host.agent.wait()
    host.controller.intents.clear()
    host.start_agent()  # the shim's thread finds it, with no call by the program
    eventually(lambda: [i.src_port for i in intents(host, 2).values()][1:] == [60001])
    rank.finish()
    intents(host, 0)

    host.start_rank(ISN_ROCE_MOVE="1", REFUSE_MOVE="1", **provider).connect()
    intent = intents(host, 1)[17]
    steer(host, intent, 60002)
    eventually(lambda: not host.controller.intents[intent.id].can_reconnect)
    assert host.controller.intents[intent.id].src_port == intent.src_port


@pytest.mark.root
def test_a_container_needs_one_mount_and_one_variable(bare_host):
    host = bare_host
    shared = host.folder / "shared"
    host.start_agent("--shim-folder", shared)
    script = f"""
        mount -t tmpfs none /run; mkdir /run/mine; mount --bind {shared} /run/mine
        mount -t tmpfs none {shared}; mount -t tmpfs none {host.socket.parent}
        LD_PRELOAD=/run/mine/libisn_verbs.so exec "$0"
    """
    container = [
        "/usr/bin/unshare",
        "--mount",
        "--pid",
        "--net",
        "--kill-child",
        "sh",
        "-ec",
        script,
    ]
    variables = {"LD_PRELOAD": None, "ISN_AGENT": None, "ISN_JOB": None, "SLURM_JOB_ID": "41"}
    ranks = [host.start_rank(within=container, **variables) for _ in range(2)]  # both are pid 1
    assert [rank.connect() for rank in ranks] == [[1], [2]]
    assert intents(host, 2)[17].job == "41"
    ranks[0].process.kill()
    assert intents(host, 1)[17].src_port == 49154


@pytest.mark.root
def test_a_user_is_believed_only_about_their_own_queue_pairs(host):
    owner = host.start_rank()
    assert owner.connect() == [1]
    other = host.start_rank(within=ORDINARY_USER)
    other.do("create", 4, 0)
    theirs = {"thread": other.process.pid}
    host.set_kernel({17: {"thread": owner.process.pid}, 19: theirs, 20: theirs})
    assert other.do("connect", 0, 3, PEER, 0) == [0, 0, 2]
    assert other.do("connect", 3, 1, PEER, 1) == [1]  # the owner's port
    found = intents(host, 3)
    assert {number: intent.can_pin for number, intent in found.items()} == {
        17: True,
        19: True,
        20: False,
    }
    assert "belongs to user 54321" in host.said()

    roce = {"src": "10.0.1.1", "dst": "10.0.2.1", "protocol": "udp", "dst_port": 4791}
    announced = [
        roce | {"id": "port", "src_port": 49153},
        roce | {"id": "number", "src_port": 50000, "queue_pair": {"number": 17}},
    ]
    code = "import socket, sys; s = socket.socket(1); s.connect(sys.argv[1]); "
    code += "s.send(sys.argv[2].encode()); f = s.makefile(); f.readline(); print(f.readline())"
    lines = f'{{"version": 1}}\n{json.dumps({"intents": announced})}\n'
    answer = subprocess.check_output([*ORDINARY_USER, AGENT[0], "-c", code, host.socket, lines])
    assert [rejection["reason"] for rejection in json.loads(answer)["rejections"]] == [
        "udp port 49153 is another user's",
        "only the verbs shim may name a queue pair",
    ]


def test_bad_lines_end_only_their_own_connection(host):
    rank = host.start_rank()
    rank.connect()
    facts = "dev0 1 mlx5 Ethernet RoCE_v2 ::ffff:10.0.1.1 ::ffff:10.0.2.1 17 18 5 0 0"
    lines = ["what", "ask 1", "ended x 0 0 0", f"connected 1 {facts}", "env A " + "x" * 2000]
    lines += [f"ask 1 {facts} -1 0 0 0", f"ask 1 {facts.replace('::', ':')} 0 0 0 0"]
    for line in lines:
        with socket.socket(socket.AF_UNIX) as sock:
            sock.connect(str(host.socket))
            sock.sendall(f"verbs 1\n{line}\n".encode())
            assert sock.recv(100) == b""
    assert host.said().count("dropping process") == len(lines)
    assert intents(host, 1)[17].src_port == 49153
