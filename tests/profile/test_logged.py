"""Profiles from NCCL logs. They are written here, in the form of the lines in NCCL's source."""

import json
from datetime import datetime, timedelta

import pytest
from typer.testing import CliRunner

from isn_controller.errors import InputError
from isn_tools.cli.main import build_app
from isn_tools.profile.file import load_profile

MB = 1_000_000


def log(hosts, each, groups, step, steps=12, stamp="[%Y-%m-%d %H:%M:%S.%f] ", ids=True):
    """`groups` gives a rank's communicators, and `step` its calls: name, floats, peer, group."""
    lines = []
    for rank in range(hosts * each):
        who = f"node{rank // each}:{100 + rank}:{100 + rank} [{rank % each}] NCCL INFO "
        for number, members in enumerate(own := groups(rank)):
            identity = f" commId 0x{number}{members[0]:02x}" * ids
            lines.append(
                f"{who}comm 0x{number}a rank {members.index(rank)} nranks {len(members)} "
                f"cudaDev 0 busId 1000{identity} - Init COMPLETE"
            )
        for turn in range(-1, steps):
            at = (datetime(2026, 1, 1) + timedelta(seconds=0.8 * turn)).strftime(stamp)
            calls = [("Broadcast", 9 * MB, 0, 0)] if turn < 0 else step(rank, turn)
            lines += (
                f"{at}{who}{name}: opCount {turn + 1:x} sendbuff (nil) recvbuff 0x7f00 "
                f"count {count} datatype 7 op 0 root {peer} comm 0x{group}a "
                f"[nranks={len(own[group])}] stream 0x55"
                for name, count, peer, group in calls
            )
    return lines


@pytest.fixture
def isn(tmp_path):
    def isn(lines, *options):
        files = [tmp_path / "a.log", tmp_path / "b.log"]
        files[0].write_text("\n".join(lines[: len(lines) // 2]))
        files[1].write_text("\n".join(lines[len(lines) // 2 :]))
        words = ["profile", "--nccl-log", *map(str, files), *options]
        text = CliRunner().invoke(build_app(), words, catch_exceptions=False).stdout
        return json.loads(text) if "--json" in options else text

    return isn


def sizes(answer):
    return {part["pattern"]: part["bytes_per_step"] for part in answer["parts"]}


def buckets(rank, turn):
    loss = [("AllReduce", 1, 0, 0)] * (turn % 5 == 0)
    return [("AllReduce", count * MB, 0, 0) for count in (1, 6, 6, 3)] + loss


def test_data_parallel_training_is_a_ring_and_both_outputs_load_alike(isn, tmp_path):
    lines = log(4, 1, lambda rank: [range(4)], buckets)
    answer = isn(lines, "--json")
    assert sizes(answer) == {"ring": pytest.approx(64 * MB * 2 * 3 / 4)}
    assert (answer["hosts"], answer["communication_share"]) == (4, None)
    assert answer["step_seconds"] == pytest.approx(0.8)
    for text in (json.dumps(answer), isn(lines)):
        (file := tmp_path / "profile").write_text(text)
        profile = load_profile(file)
        assert (profile.parts[0].bytes_per_step, profile.hosts) == (pytest.approx(96 * MB), 4)


@pytest.mark.parametrize("ids", [True, False])
def test_what_stays_in_a_host_is_left_out_and_a_ring_leaves_each_host_once(isn, ids):
    def step(rank, turn):
        return [("AllReduce", 50 * MB, 0, 1), ("AllGather", MB, 0, 0), ("ReduceScatter", MB, 0, 0)]

    lines = log(2, 4, lambda r: [range(8), range(r // 4 * 4, r // 4 * 4 + 4)], step, ids=ids)
    answer = isn(lines, "--json")
    assert sizes(answer) == {"ring": 2 * 7 * 4 * MB} and answer["hosts"] is None


def test_sends_are_told_apart_by_where_they_go(isn):
    def stages(rank, turn):
        peers = [peer for peer in (rank - 1, rank + 1) if 0 <= peer < 5]
        return [(name, MB, peer, 0) for peer in peers for name in ("Send", "Recv")] * 3 + [
            ("AllReduce", MB, 0, 0)
        ]

    def experts(rank, turn):
        return [("Send", MB + 1000 * (turn * peer % 7), peer, 0) for peer in range(8)]

    found = sizes(isn(log(5, 1, lambda rank: [range(5)], stages), "--json"))
    assert found == {"pipeline": 24 * MB, "ring": 6.4 * MB}
    found = sizes(isn(log(4, 2, lambda rank: [range(8)], experts), "--json"))
    assert found == {"all-to-all": pytest.approx(2 * 6 * 4 * MB, 0.01)}
    for name, pattern, size in (("AlltoAll", "all-to-all", 12 * MB), ("Gather", "incast", 4 * MB)):
        lines = log(4, 1, lambda rank: [range(4)], lambda *_, name=name: [(name, MB, 0, 0)])
        assert sizes(isn(lines, "--json")) == {pattern: size}


def test_what_a_log_cannot_show_is_unknown_until_the_user_says(isn):
    def sweep(rank, turn):
        return [("AllReduce", (turn + 1) * MB, 0, 0)]

    lines = log(2, 1, lambda rank: [range(2)], sweep)
    assert "\nbytes: unknown\nstep: unknown\n" in isn(lines) and "--steps" in isn(lines)
    assert "\nbytes: 29MB\nstep: 2s\n" in isn(lines, "--steps=12", "--step=2s")
    for stamp in ("", "[%Y-%m-%d %H:%M:%S] "):
        answer = isn(log(2, 1, lambda rank: [range(2)], buckets, stamp=stamp), "--json")
        assert answer["step_seconds"] is None and sizes(answer) == {"ring": pytest.approx(64 * MB)}


def test_connections_alone_give_the_pattern(isn):
    lines = [
        f"n{host}:1:2 [0] NCCL INFO Channel 00/{index} : {a}[0] -> {b}[0] [{way}] via NET/IB/0"
        for index, a, b in [(0, i, (i + 1) % 4) for i in range(4)] + [(1, i, 0) for i in (1, 2, 3)]
        for host, way in ((a, "send"), (b, "receive"))
    ]
    assert sizes(isn(lines, "--json")) == {"ring": None, "incast": None}


def test_logs_that_cannot_serve_are_refused_with_the_cure(isn):
    lines = log(2, 1, lambda rank: [range(2)], buckets)
    for bad, cause in (
        (["hello"], "NCCL_DEBUG=INFO"),
        ([line for line in lines if "node0" in line], "give all logs"),
        ([line for line in lines if "opCount" in line], "INIT,COLL"),
        (log(1, 2, lambda rank: [range(2)], buckets), "nothing is sent from one host to another"),
    ):
        with pytest.raises(InputError, match=cause):
            isn(bad)
