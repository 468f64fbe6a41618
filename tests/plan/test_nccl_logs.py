"""NCCL logs. The logs here are written for the tests."""

import pytest

from isn_controller.errors import InputError
from isn_tools.plan.nccl_flows import USES, read_nccl
from tests.support.fabrics import clos

FABRIC = clos(leaves=4, spines=2, hosts_per_leaf=2, rails=2)


def pairs(traffic):
    return [f"{FABRIC.nics[flow.src]}>{FABRIC.nics[flow.dst]}" for flow in traffic.flows]


@pytest.fixture
def nccl(tmp_path):
    def read(*logs, maps=(), uses=USES):
        paths = [tmp_path / f"{i}.log" for i in range(len(logs))]
        for path, lines in zip(paths, logs, strict=True):
            path.write_text("\n".join(lines) + "\n")
        return read_nccl(paths, FABRIC, list(maps), list(uses))

    return read


def says(host, text, thread=2):
    return f"{host}:1:{thread} [0] NCCL INFO {text}"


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
    assert pairs(one_sided) == ["h1:eth1>h3:eth1"] and "guessed" in one_sided.notes[-1]
    with pytest.raises(InputError, match="can be joined to its receiver"):
        nccl(lines)


def test_rings_and_trees_can_be_chosen(nccl):
    tree = "Channel 00/0 : 1[0] -> 0[0] [{}] via NET/IB/{}"
    lines = [*connection("h1", "h3"), *(says(host, "Connected all rings") for host in ("h1", "h3"))]
    lines += [*connection("h3", "h1", tree), says("h3", "Connected all trees")]
    assert "1 for rings, 1 for trees" in nccl(lines).notes[-1]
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
    assert (
        pairs(traffic) == ["h1:eth1>h3:eth0"] and "match nothing in the log: x." in traffic.notes[0]
    )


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
