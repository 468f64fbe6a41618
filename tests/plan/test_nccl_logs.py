"""NCCL logs. The logs here are written for the tests."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from isn_controller.errors import InputError
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.headers import ROCE_PORT
from isn_tools.plan import nccl_join, nccl_records
from isn_tools.plan.nccl_flows import USES, read_nccl
from isn_tools.plan.nccl_log import read_logs
from tests.support.fabrics import clos
from tests.support.nccl_logs import write_job_log

FABRIC = clos(leaves=4, spines=2, hosts_per_leaf=2, rails=2)


def pairs(traffic):
    return [f"{FABRIC.nics[flow.src]}>{FABRIC.nics[flow.dst]}" for flow in traffic.flows]


@pytest.fixture
def nccl(tmp_path):
    def read(*logs, maps=(), uses=USES, fabric=FABRIC):
        paths = [tmp_path / f"{i}.log" for i in range(len(logs))]
        for path, lines in zip(paths, logs, strict=True):
            path.write_text("\n".join(lines) + "\n")
        return read_nccl(paths, fabric, list(maps), list(uses))

    return read


def notes(traffic):
    return " ".join(traffic.notes)


def says(host, text, thread=2, pid=1):
    return f"{host}:{pid}:{thread} [0] NCCL INFO {text}"


def connection(src, dst, form="Channel 00/0 : 0[0] -> 1[0] [{}] via NET/IB/{}/GDRDMA", nics=(1, 0)):
    return [says(src, form.format("send", nics[0])), says(dst, form.format("receive", nics[1]))]


@pytest.mark.parametrize(
    "form",
    [
        "Ring 00 : 7 -> 8 [{}] via NET/Socket/{}",
        "Channel 00 : 3[ca000] -> 2[c7000] [{}] via NET/IB/{}/GDRDMA",
        "Channel 01/0 : 3[ca000] -> 2[c7000] [{}] via NET/IB/{}(5)/GDRDMA",
        "Channel 01/1 : 3[3] -> 10[2] [{}] via NET/AWS Libfabric/{}/GDRDMA(PCI)/Shared",
        "Channel 00/0 : 0[c1000] -> 8[c1000] [{}] via NET/IB/{}/GDRDMA comm 0x55aa nRanks 16",
    ],
)
@pytest.mark.parametrize(
    "prefix",
    ["", "[1,0]<stdout>:", "[rank3]: ", "[2026-03-01 10:11:12] ", "\x1b[36m(Worker pid=7)\x1b[0m "],
)
def test_each_release_and_launcher_gives_the_connection(nccl, form, prefix):
    assert pairs(nccl([prefix + line for line in connection("h1", "h3", form)])) == [
        "h1:eth1>h3:eth0"
    ]


def test_records_may_share_a_line_or_lie_in_several_files(nccl):
    send, receive = connection("h1", "h3")
    assert pairs(nccl([send], [receive])) == ["h1:eth1>h3:eth0"]
    assert pairs(nccl([says("h3", "hello"), send + receive])) == ["h1:eth1>h3:eth0"]


def test_communicators_with_the_same_ranks_are_told_apart(nccl):
    def init(host, rank, identity):
        return says(
            host,
            f"comm 0x1 rank {rank} nranks 2 cudaDev 0 commId {identity} - Init COMPLETE",
        )

    lines = connection("h1", "h3") + connection("h2", "h4")
    inits = [
        init("h1", 0, "0xaa"),
        init("h3", 1, "0xaa"),
        init("h2", 0, "0xbb"),
        init("h4", 1, "0xbb"),
    ]
    assert pairs(nccl(lines + inits)) == ["h1:eth1>h3:eth0", "h2:eth1>h4:eth0"]
    one_sided = nccl([lines[0], *inits])
    assert pairs(one_sided) == ["h1:eth1>h3:eth1"] and "only one end logged: 1." in notes(one_sided)
    with pytest.raises(InputError, match="can be joined to its receiver"):
        nccl(lines)


def test_rings_and_trees_can_be_chosen(nccl):
    tree = "Channel 00/0 : 1[0] -> 0[0] [{}] via NET/IB/{}"
    lines = [*connection("h1", "h3"), *(says(host, "Connected all rings") for host in ("h1", "h3"))]
    lines += [*connection("h3", "h1", tree), says("h3", "Connected all trees")]
    assert [flow.collective for flow in nccl(lines).flows] == ["rings", "trees"]
    assert pairs(nccl(lines, uses=["trees"])) == ["h3:eth1>h1:eth0"]


def test_what_does_not_match_is_named_and_can_be_mapped(nccl, tmp_path):
    lines = [
        *connection("gpu-a", "H3.example.org", nics=(0, 4)),
        says("H3.example.org", "NET/IB : Using [4]mlx5_4:1/RoCE"),
    ]
    with pytest.raises(
        InputError, match=r"(?s)hosts of the log: gpu-a;.*H3.example.org:4 \(mlx5_4\)"
    ):
        nccl(lines)
    assert pairs(nccl(lines, maps=["gpu-a=h2", "mlx5_4=eth1"])) == ["h2:eth0>h3:eth1"]
    (tmp_path / "map").write_text("# log, fabric\ngpu-a:0 h4:eth1\nH3.example.org:4, eth0\n")
    assert pairs(nccl(lines, maps=[str(tmp_path / "map")])) == ["h4:eth1>h3:eth0"]


def test_addresses_in_the_log_identify_hosts_and_nics(nccl):
    lines = connection("a", "b", "Ring 00 : 0 -> 1 [{}] via NET/Socket/{}", (0, 0))
    lines += [
        says("a", "NET/Socket : Using [0]ens5:10.0.2.2<0>"),
        says("b", "Bootstrap : Using ens5:10.0.3.1<0>"),
    ]
    assert pairs(nccl(lines)) == ["h2:eth1>h3:eth0"]


def test_a_plugins_devices_are_known_by_their_ib_names(nccl):
    lines = connection("h1", "h3", "Channel 00/0 : 0[0] -> 1[0] [{}] via NET/IBext_v8/{}", (0, 0))
    traffic = nccl(
        [*lines, says("h1", "NET/IB : Using [0]mlx5_2:1/RoCE")], maps=["mlx5_2=eth1,x=h2"]
    )
    assert pairs(traffic) == ["h1:eth1>h3:eth1"] and "match nothing in the log: x." in notes(
        traffic
    )
    assert "device list is missing: 1." in notes(traffic)


def test_a_hosts_name_counts_for_more_than_its_address(nccl):
    lines = connection("h1", "h3", "Ring 00 : 0 -> 1 [{}] via NET/Socket/{}", (0, 0))
    assert pairs(nccl([*lines, says("h1", "NET/Socket : Using [0]x:10.0.1.2<0>")])) == [
        "h1:eth0>h3:eth0"
    ]


def test_lazy_connections_of_overlapping_communicators_are_all_kept(nccl):
    groups, lines = [("h1", "h2"), ("h3", "h4"), ("h1", "h3"), ("h2", "h4")], []
    for i, hosts in enumerate(groups):
        for rank, host in enumerate(hosts):
            lines.append(
                says(host, f"comm 0x{i} rank {rank} nranks 2 commId 0x{i} - Init START", 9)
            )
        lines += connection(*hosts)
    assert sorted(pairs(nccl(lines))) == sorted(f"{a}:eth1>{b}:eth0" for a, b in groups)


TWO = "NET/IB : Using [0]mlx5_0:1/RoCE [1]mlx5_1:1/RoCE [RO]"


def ring(hosts, using=(TWO,), via="IB/0", pids=None, comm_id="0xaa", addresses=None):
    """Return the lines of a ring, with one process on each of the hosts."""
    lines = []
    for rank, host in enumerate(hosts):
        before, after = (rank - 1) % len(hosts), (rank + 1) % len(hosts)
        identity = f" commId {comm_id}" if comm_id else ""
        texts = [f"Bootstrap : Using eth9:{addresses[rank]}<0>"] if addresses else []
        texts += [
            *using,
            f"Channel 00/0 : {before}[0] -> {rank}[0] [receive] via NET/{via}/GDRDMA",
            f"Channel 00/0 : {rank}[0] -> {after}[0] [send] via NET/{via}/GDRDMA",
            "Connected all rings",
            f"comm 0x1 rank {rank} nranks {len(hosts)} busId 1000{identity} - Init COMPLETE",
        ]
        lines += [says(host, text, pid=pids[rank] if pids else 1) for text in texts]
    return lines


def both_ways(*nics):
    return sorted(f"{a}:{nic}>{b}:{nic}" for a, b in (("h1", "h3"), ("h3", "h1")) for nic in nics)


def with_nics(fabric, **changes):
    """Return the fabric with each host's NICs changed. A change has a value for each NIC."""
    hosts = []
    for host in fabric.topology.hosts:
        nics = (
            nic._replace(**{field: values[i] for field, values in changes.items()})
            for i, nic in enumerate(host.nics)
        )
        hosts.append(replace(host, nics=tuple(nics)))
    return Fabric(replace(fabric.topology, hosts=tuple(hosts)))


@pytest.mark.parametrize(
    ("using", "via", "guessed"),
    [
        (["NET/IB : Using [0]={[0] mlx5_0:1/RoCE, [1] mlx5_1:1/RoCE} [RO]"], "IBext_v8/0", False),
        (["NET/IB : Using [0]={[0] mlx4_0:1/RoCE, [1] mlx4_0:2/RoCE} "], "IB/0", False),
        ([TWO, "NET/IB : Made virtual device [2] name=mlx5_0+mlx5_1 speed=2"], "IB/2", False),
        ([TWO, "NET/X v9 : GPU Direct RDMA Enabled for HCA 5 'mlx5_0+mlx5_1'"], "X v9/5", False),
        ([TWO], "IB/2", True),
    ],
)
def test_merged_ports_carry_half_each(nccl, using, via, guessed):
    traffic = nccl(ring(["h1", "h3"], using, via))
    assert sorted(pairs(traffic)) == both_ways("eth0", "eth1")
    assert {flow.weight for flow in traffic.flows} == {0.5}
    assert ("fused devices that no line names: 2." in notes(traffic)) == guessed


def test_a_fused_device_can_be_mapped(nccl):
    traffic = nccl(ring(["h1", "h3"], via="IB/7"), maps=["7=eth0+eth1"])
    assert sorted(pairs(traffic)) == both_ways("eth0", "eth1")


@pytest.mark.parametrize("plugin", ["IB", "IBext_v8", "NCCL RDMA Plugin v10", "SPCX"])
def test_any_plugin_finds_its_devices_by_their_rdma_names(nccl, plugin):
    fabric = with_nics(FABRIC, rdma=["mlx5_1", "mlx5_0"])
    traffic = nccl(ring(["h1", "h3"], via=f"{plugin}/0"), fabric=fabric)
    assert sorted(pairs(traffic)) == both_ways("eth1") and not traffic.notes
    assert {flow.dst_port for flow in traffic.flows} == {ROCE_PORT}


def test_a_bond_carries_half_on_each_port(nccl):
    fabric = with_nics(FABRIC, rdma=["mlx5_0", "mlx5_0"])
    assert sorted(pairs(nccl(ring(["h1", "h3"]), fabric=fabric))) == both_ways("eth0", "eth1")


def test_a_front_end_nic_is_not_device_0(nccl):
    fabric = with_nics(FABRIC, role=["frontend", "gpu"])
    assert sorted(pairs(nccl(ring(["h1", "h3"], ()), fabric=fabric))) == both_ways("eth1")


@pytest.mark.parametrize("rdma", [["mlx5_9", "mlx5_10"], [None, None]])
def test_each_process_has_its_own_devices(nccl, rdma):
    lines = []
    for n in (10, 9):
        own = ring(["h1", "h3"], [f"NET/IB : Using [0]mlx5_{n}:1/RoCE"], "IB/0", [n, n], f"0x{n}")
        lines += [line.replace("[0] ", f"[{n}] ") for line in own]
    traffic = nccl(lines, fabric=with_nics(FABRIC, rdma=rdma))
    assert sorted(pairs(traffic)) == both_ways("eth0", "eth1")


@pytest.mark.parametrize("kept", [0, 30, 60, 66])
def test_a_receive_shows_a_connection_whose_send_is_lost_or_torn(nccl, kept):
    lines = ring(["h1", "h3"])
    lines[:5] = [line.replace("IB/0", "IB/1") for line in lines[:5]]
    lines[2:4] = [lines[2][:kept] + " " + lines[3]]
    traffic = nccl(lines)
    assert sorted(pairs(traffic)) == ["h1:eth1>h3:eth0", "h3:eth0>h1:eth1"]
    assert "only one end logged: 1." in notes(traffic)
    assert ("1 line of connections (torn" in notes(traffic)) == (kept >= 60)


def test_what_the_logs_lack_is_counted(nccl):
    lines = [line for line in ring(["h1", "h2", "h3"]) if not line.startswith("h3")]
    lines[2] += " [repeated 2x across cluster]"
    traffic = nccl(lines)
    assert pairs(traffic) == ["h1:eth0>h2:eth0"]
    assert "log's 3 connections, the plan has 1. Left out: 2 whose other host" in notes(traffic)
    assert "2 lines that Ray left out" in notes(traffic) and "1 of 3 ranks" in notes(traffic)


@pytest.mark.parametrize("comm_id", ["0xaa", None])
@pytest.mark.parametrize("pids", [[1, 2], [1, 1]])
def test_hosts_of_one_name_are_told_apart_by_address(nccl, pids, comm_id):
    lines = ring(["box"] * 2, pids=pids, comm_id=comm_id, addresses=["10.0.1.1", "10.0.3.1"])
    assert sorted(pairs(nccl(lines))) == both_ways("eth0")
    lines = ring(["box"] * 2, pids=pids, comm_id=comm_id, addresses=["192.0.2.1", "192.0.2.3"])
    with pytest.raises(InputError, match=r"like --map 192\.0\.2\.\d=h1"):
        nccl(lines)
    assert sorted(pairs(nccl(lines, maps=["192.0.2.1=h1,192.0.2.3=h3"]))) == both_ways("eth0")


def test_hosts_of_one_name_and_no_address_are_mapped_by_process(nccl):
    lines = ring(["box"] * 2, pids=[7, 8])
    with pytest.raises(InputError, match=r"like --map box/\d=HOST"):
        nccl(lines, maps=["box=h1"])
    assert sorted(pairs(nccl(lines, maps=["box/7=h1,box/8=h3"]))) == both_ways("eth0")


def test_mixed_lines_of_equal_names_and_pids_need_a_launchers_labels(nccl):
    lines = ring(["box"] * 2, addresses=["10.0.1.1", "10.0.3.1"])
    mixed = [(rank, lines[6 * rank + i]) for i in range(6) for rank in (0, 1)]
    assert sorted(pairs(nccl([f"{rank}: {line}" for rank, line in mixed]))) == both_ways("eth0")
    with pytest.raises(InputError, match="their lines are mixed"):
        nccl([line for _, line in mixed])


@pytest.mark.parametrize("form", ["<host-{}>", "[node {}]", "***{}", "gpu-<{}>"])
def test_redacted_names_can_be_mapped(nccl, form):
    a, b = (form.format(n).replace(" ", "_") for n in (1, 2))
    assert sorted(pairs(nccl(ring([a, b]), maps=[f"{a}=h1,{b}=h3"]))) == both_ways("eth0")


@pytest.mark.parametrize("ids", [("0xaa", "0xbb"), ("0xaa", "0xaa"), (None, None)])
@pytest.mark.parametrize("pid", [1, 9])
def test_only_the_last_attempt_counts(nccl, ids, pid):
    addresses = ["192.0.2.1", "192.0.2.2", "192.0.2.3"]
    first = ring(["h1", "h2", "h3"], comm_id=ids[0], addresses=addresses)
    addresses[1:] = "192.0.2.3", "192.0.2.4"
    second = ring(["h1", "h3", "h4"], pids=[pid] * 3, comm_id=ids[1], addresses=addresses)
    traffic = nccl(first + second)
    assert sorted(pairs(traffic)) == ["h1:eth0>h3:eth0", "h3:eth0>h4:eth0", "h4:eth0>h1:eth0"]
    assert "log's 6 connections, the plan has 3. Left out: 3 of earlier runs" in notes(traffic)


@pytest.mark.parametrize("ids", [("0xaa", "0xbb"), (None, None)])
def test_a_job_may_restart_within_its_processes(nccl, ids):
    ended = "comm 0x1 rank {} nranks 2 cudaDev 0 busId 1000 - Abort COMPLETE"
    lines = ring(["h1", "h3"], comm_id=ids[0])
    lines += [says("h1", ended.format(0)), says("h3", ended.format(1))]
    assert sorted(pairs(nccl(lines))) == both_ways("eth0")
    lines += ring(["h1", "h3"], (), "IB/1", comm_id=ids[1])
    assert sorted(pairs(nccl(lines))) == both_ways("eth1")


@pytest.mark.parametrize("junk", ["  8  float  sum  -1", "loss=0.25", "done", " 7%|# | 2it/s]"])
@pytest.mark.parametrize("line", range(5))
def test_other_output_may_stick_to_any_line(nccl, junk, line):
    lines = ring(["a", "ba"])
    lines[line] = junk + lines[line]
    lines[5 + line] = junk + lines[5 + line]
    traffic = nccl(lines, maps=["a=h1,ba=h3"])
    assert sorted(pairs(traffic)) == both_ways("eth0") and "Missing" not in notes(traffic)


@pytest.mark.parametrize(("cut", "unreadable"), [(2, False), (5, True), (6, True)])
def test_other_output_may_tear_a_hosts_name(nccl, cut, unreadable):
    lines = ring(["gpu1n0", "gpu3n0"])
    lines[2] = "7it/s] " + lines[2][cut:]
    traffic = nccl(lines, maps=["gpu1n0=h1,gpu3n0=h3"])
    assert sorted(pairs(traffic)) == both_ways("eth0")
    assert ("1 line of connections (torn" in notes(traffic)) == unreadable


@pytest.mark.parametrize("order", [["Channel 00/01 :    0   1   2   3"], []])
def test_old_releases_rings_are_told_from_their_trees(nccl, order):
    links = [(0, 1), (1, 2), (2, 3), (3, 0), (0, 2), (2, 0), (2, 1), (3, 2)]
    lines = [says("h1", text) for text in order]
    # With the rings' order in the log, that of the lines does not matter.
    for a, b in reversed(links) if order else links:
        form = f"Channel 00 : {a}[1000] -> {b}[1000] [{{}}] via NET/IB/{{}}"
        lines += connection(f"h{a + 1}", f"h{b + 1}", form, (0, 0))
    lines += [says(f"h{n + 1}", f"comm 0x1 rank {n} nranks 4 - Init COMPLETE") for n in range(4)]
    traffic = nccl(lines, uses=["rings"])
    assert sorted(pairs(traffic)) == [f"h{a + 1}:eth0>h{b + 1}:eth0" for a, b in links[:4]]
    assert "4 not chosen by --nccl-use" in notes(traffic)


def test_infiniband_is_not_roce(nccl):
    using = ["NET/IB : Using [0]mlx5_0:1/IB/SHARP [1]mlx5_1:1/RoCE"]
    with pytest.raises(InputError, match=r"InfiniBand \(2 connections\), not RoCE"):
        nccl(ring(["h1", "h3"], using))
    traffic = nccl(ring(["x", "y"], using), ring(["h1", "h3"], using, "IB/1", comm_id="0xbb"))
    assert sorted(pairs(traffic)) == both_ways("eth1") and "2 on InfiniBand" in notes(traffic)


def test_queue_pairs_are_those_that_the_log_states(nccl):
    stated = [TWO, "NCCL_IB_QPS_PER_CONNECTION set by environment to 8."]
    assert nccl(ring(["h1", "h3"], stated)).queue_pairs == 8
    assert nccl(ring(["h1", "h3"])).queue_pairs == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_gives_the_encoding(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(nccl_records, "_BLOCK_BYTES", 301)
    (tmp_path / "log").write_bytes(("\ufeff" + "\r\n".join(ring(["h1", "h3"]))).encode(encoding))
    assert sorted(pairs(read_nccl([tmp_path / "log"], FABRIC, [], USES))) == both_ways("eth0")


@pytest.mark.parametrize("lost", [None, "[send]", "[receive]"])
def test_a_job_of_many_communicators_that_connect_later(tmp_path, lost):
    path = tmp_path / "log"
    true = write_job_log(path, [f"n{i}" for i in range(16)], gpus=2)
    if lost:
        rng = random.Random(1)
        lines = path.read_text().splitlines(keepends=True)
        path.write_text("".join(line for line in lines if lost not in line or rng.random() > 0.1))
    log = read_logs([path])
    found = Counter(
        (c.src.host, c.src.device, c.dst.host, c.dst.device, c.use) for c in log.connections
    )
    assert not found - true
    assert found.total() + log.lost == true.total()
    recovered = sum(c.one_sided for c in log.connections)
    assert recovered > log.lost if lost else recovered == log.lost == 0


def test_communicators_whose_lines_look_alike_are_not_compared_in_pairs(tmp_path, monkeypatch):
    comparisons = []
    monkeypatch.setattr(nccl_join, "_same_gpu", lambda *halves: comparisons.append(halves))
    for comm_id, joined in (("0x{}", 400), ("", 0)):
        rings = (ring([f"a{i}", f"b{i}"], comm_id=comm_id.format(i)) for i in range(200))
        (tmp_path / "log").write_text("\n".join(line for lines in rings for line in lines))
        log = read_logs([tmp_path / "log"])
        assert (len(log.connections), log.lost) == (joined, 400 - joined)
        assert all(c.src.host[1:] == c.dst.host[1:] for c in log.connections)
    assert len(comparisons) < 4000


def test_a_process_may_not_log_communicators_without_end(nccl):
    with pytest.raises(InputError, match="more than 4,096 lines"):
        nccl([says("h1", "comm 0x1 rank 0 nranks 2 commId 0x1 - Init COMPLETE")] * 5000)


def test_a_number_of_thousands_of_digits_is_no_connection(nccl):
    with pytest.raises(InputError, match="line is whole"):
        nccl([line.replace("Channel 00", "Channel " + "1" * 5000) for line in ring(["h1", "h3"])])
