"""Phases, predictions and savings, on generated runs whose answers are known."""

import json

import pytest
from typer.testing import CliRunner

from isn_controller.errors import InputError
from isn_tools.cli.main import build_app
from tests.support.recordings import by_phase, energy, values, write_run

STATED = ["--watts", "preprocessing=100,computing=500,communicating=200"]
CROSSING = ["h1", "h5", "h2", "h6", "h3", "h7", "h4", "h8"]


def test_overlap_counts_once_and_as_computing(tmp_path):
    write_run(run := tmp_path / "run", steps=12, buckets=3)
    found = energy(run, *STATED, "--skip", 2)
    assert by_phase(found, "seconds") == pytest.approx([2, 6, 1])
    assert found["overlapped_seconds"]["value"] == pytest.approx(2)
    assert by_phase(found, "joules") == pytest.approx([400, 6000, 400])
    assert by_phase(found["ranks"][1], "joules") == pytest.approx([200, 3000, 200])
    assert values(found["total"], "basis") == ["measured", "estimated"]


@pytest.mark.parametrize("buckets, slow", [(1, 0), (4, 0), (4, 0.25)])
@pytest.mark.parametrize(
    "options, other",
    [
        (["--ranks", 6], {"ranks": 6}),
        (["--bandwidth", "0.25x"], {"rate": 2e6}),
        (["--bandwidth", "80Mbps"], {"rate": 80e6}),
        (["--ranks", 4, "--same-batch"], {"ranks": 4, "load": 0.1, "compute": 0.3}),
    ],
)
def test_a_prediction_is_what_the_other_run_does(tmp_path, buckets, slow, options, other):
    job = {"steps": 5, "buckets": buckets, "slow": slow}
    write_run(tmp_path / "a", **job)
    write_run(tmp_path / "b", **job | other | {"slow": slow / (1 + ("load" in other))})
    predicted = energy(tmp_path / "a", *options)["prediction"]
    real = energy(tmp_path / "b")["ranks"]
    right = [(a + b) / 10 for a, b in zip(*(by_phase(r, "seconds") for r in real[:2]), strict=True)]
    assert values(predicted["step_seconds"]) == pytest.approx(right, rel=0.005)
    assert predicted["steps"] == pytest.approx(5 / 3 if other == {"ranks": 6} else 5)


@pytest.mark.parametrize("asynchronous, waited", [(False, 0.1), (True, 0.3)])
def test_a_late_start_is_a_wait_for_data_only_on_a_device(tmp_path, asynchronous, waited):
    """A transfer of 0.3 s was queued at 0 s and began at 0.8 s. It becomes one of 1.1 or 0.5 s."""
    header = {"version": 1, "rank": 0, "size": 2, "host": "a", "epoch": 0}
    step = {
        "end": 1.1,
        "waits": [[0, 1, 1.1]],
        "operations": [["all_reduce", 10**6, 2, 0, 0.8, 1.1]],
    }
    lines = [header | {"asynchronous": asynchronous}, step]
    (file := tmp_path / "rank-0.jsonl").write_text("\n".join(map(json.dumps, lines)))
    rate = 8e6 / (0.5 if asynchronous else 1.1)
    predicted = energy(file, "--bandwidth", f"{rate}bps")["prediction"]["step_seconds"]
    assert predicted["communicating"]["value"] == pytest.approx(waited)


def test_the_saving_between_two_runs(tmp_path):
    write_run(isn := tmp_path / "isn", steps=10)
    write_run(ecmp := tmp_path / "ecmp", steps=20, rate=4e6)
    saved = energy(isn, "--ecmp", ecmp, *STATED)["saving"]["saved"]
    assert values(saved) == pytest.approx([3, 2 * 3 * 200])
    assert values(saved, "basis") == ["estimated"] * 2
    write_run(wider := tmp_path / "wider", ranks=3)
    with pytest.raises(InputError, match="compare runs of the same ranks"):
        energy(isn, "--ecmp", wider)


def test_the_saving_on_a_topology_with_its_watts(tmp_path):
    write_run(run := tmp_path / "run", ranks=8, steps=10, hosts=CROSSING)
    (topology := tmp_path / "fabric.yaml").write_text(
        "version: 1\nswitches: [{name: a}, {name: b}, {name: s1}, {name: s2}, {name: s3}, "
        "{name: s4}]\nhosts:\n"
        + "".join(
            f"- {{name: h{n}, power: 500W, idle_power: 100, nics: [{{name: e, ip: 10.0.0.{n}}}]}}\n"
            for n in range(1, 9)
        )
        + "links:\n"
        + "".join(
            f"- {{endpoints: ['{end}', '{'ab'[n > 4]}:{port}'], rate: 8Mbps}}\n"
            for n in range(1, 9)
            for end, port in ((f"h{n}:e", n), (f"s{n % 4 + 1}:{n}", 10 + n))
        )
    )
    options = [run, "--topology", topology, "--saving"]
    found = energy(*options)
    saving, exchange = found["saving"], 10 * 2 * 7 / 8 * 0.3
    assert values(found["kinds"][0]["watts"]) == [100, 500, 100]
    assert saving["isn"]["seconds"]["value"] == pytest.approx(8 + exchange)
    assert values(saving["saved"]) == pytest.approx([exchange, 8 * 100 * exchange], rel=0.001)
    assert values(saving["saved"], "basis") == ["predicted"] * 2
    in_order = energy(*options, "--hosts", ",".join(sorted(CROSSING)))["saving"]
    assert in_order["saved"]["seconds"]["value"] == pytest.approx(0, abs=1e-6)
    text = CliRunner().invoke(build_app(), ["energy", *map(str, options), "--ranks", "4"]).stdout
    assert all(word in text for word in ("measured", "stated", "estimated", "predicted"))
    assert "idle_power" not in " ".join(found["notes"])
    topology.write_text(topology.read_text().replace(" idle_power: 100,", ""))
    found = energy(run, "--topology", topology)
    assert found["total"]["joules"] is None and "`idle_power`" in " ".join(found["notes"])
    found = energy(run, "--topology", topology, "--watts", "pre=80,comm=90")
    assert values(found["kinds"][0]["watts"]) == [80, 500, 90]


def test_a_killed_job_counts_the_steps_that_all_ranks_ended(tmp_path):
    write_run(run := tmp_path / "run", ranks=3, steps=5)
    (file := run / "rank-1.jsonl").write_text(file.read_text()[:-20])
    (run / "rank-2.jsonl").unlink()
    found = energy(run, *STATED)
    assert found["steps"] == 4 and len(found["notes"]) == 3
    assert by_phase(found, "joules")[1] == pytest.approx(3 * 4 * 0.6 * 500)


@pytest.mark.parametrize(
    "old, new, options, cause",
    [
        ('"version": 1', '"version": 2', [], "of version 2"),
        ('"size": 2', '"size": 4', [], "not of one run"),
        ('"epoch": 178', '"epoch": 177', [], "not of one run"),
        ('"end": 2', '"end": 0', [], "jsonl:3: time runs backwards"),
        ('"waits": [[', '"waits": [["x", ', [], "jsonl:2: waits"),
        ("all_reduce", "send", ["--ranks", 4], "only data-parallel runs"),
        ("300000", "12", ["--ranks", 4], "not those of the others"),
        ("", "", ["--skip", 3], "leaves none"),
        ("", "", ["--watts", "computing=500"], "while preprocessing or communicating"),
        ("", "", ["--watts", "500"], "names no phase"),
        ("", "", ["--watts", "A100:computing=1"], "names the kind 'A100'"),
        ("node1", "h1", ["--topology", "leaf-spine-8"], "rank 0 ran on .*--hosts"),
        ("", "", ["--topology", "leaf-spine-8", "--saving", "--ranks", 9], "8 accelerators, not 9"),
        ("", "", ["--bandwidth", "0x"], "not a factor"),
    ],
)
def test_bad_input_is_refused_with_the_cause(tmp_path, old, new, options, cause):
    write_run(run := tmp_path / "run", steps=3)
    (file := run / "rank-1.jsonl").write_text(file.read_text().replace(old, new))
    with pytest.raises(InputError, match=cause):
        energy(run, *options)
