"""Reading power logs, and fitting watts to them."""

import re

import numpy as np
import pytest

from isn_controller.errors import InputError
from tests.support.recordings import (
    EPOCH,
    WATTS,
    by_phase,
    energy,
    readings,
    smi,
    stamp,
    values,
    write_run,
)

OTHER = (60.0, 280.0, 110.0)


@pytest.fixture
def fit(tmp_path):
    def fit(text, *options):
        (log := tmp_path / "power.csv").write_text(text)
        return energy(tmp_path / "run", "--power", log, *options)

    return fit


@pytest.fixture
def edges(tmp_path):
    return write_run(tmp_path / "run", steps=20)


@pytest.mark.parametrize("interval, window", [(0.1, 0), (0.1, 1), (2.37, 0), (0.5, 0.5)])
def test_the_fit_recovers_each_kinds_watts_from_noise(tmp_path, fit, interval, window):
    edges = write_run(tmp_path / "run", steps=150, load=0.4, compute=1.1, rate=4e6)
    logs = [readings(edges, w, interval, window, seed=i) for i, w in enumerate((WATTS, OTHER))]
    found = fit(smi(logs, ["NVIDIA H100", "NVIDIA A100"]))
    for kind, right in zip(found["kinds"], (WATTS, OTHER), strict=True):
        errors = np.abs(np.subtract(values(kind["watts"]), right))
        assert errors.max() < 8 and (errors < 2 * np.array(values(kind["watts"], "error"))).all()
        assert kind["fit"]["window_seconds"] == window and not kind["fit"]["inseparable"]
        assert values(kind["watts"], "basis") == ["fitted"] * 3
    right = 150 * np.array([0.4, 1.1, 0.6]) * np.add(WATTS, OTHER)
    assert by_phase(found, "joules") == pytest.approx(right, rel=0.04)
    assert found["total"]["joules"]["basis"] == "estimated"


def test_phases_that_every_window_mixes_alike_share_a_power_until_some_are_stated(tmp_path, fit):
    edges = write_run(tmp_path / "run", steps=200, load=0.05, compute=0.15, rate=48e6)
    log = smi([readings(edges, window=1, seed=seed) for seed in (0, 1)])
    found = fit(log)
    assert len(found["kinds"][0]["fit"]["inseparable"][0]) == 3
    assert "cannot tell" in " ".join(found["notes"])
    right = 2 * 200 * np.dot([0.05, 0.15, 0.05], WATTS)
    assert found["total"]["joules"]["value"] == pytest.approx(right, rel=0.01)
    watts = fit(log, "--watts", "H100:pre=90,comm=150W", "--averaging", "1s")["kinds"][0]["watts"]
    assert values(watts) == pytest.approx(WATTS, rel=0.01)
    assert values(watts, "basis") == ["stated", "fitted", "stated"]


def test_a_late_sensor_with_an_odd_window(tmp_path, fit):
    edges = write_run(tmp_path / "run")
    (kind,) = fit(smi([[(t + 0.08, w) for t, w in readings(edges, window=0.62)]]))["kinds"]
    assert values(kind["watts"]) == pytest.approx(WATTS, abs=15)
    assert kind["fit"]["lag_seconds"] == pytest.approx(0.08, abs=0.015)


def test_samples_that_keep_time_with_the_steps_are_not_trusted(tmp_path, fit):
    edges = write_run(tmp_path / "run")
    with pytest.raises(InputError, match="does not keep time with them"):
        fit(smi([readings(edges, interval=1.1)]))


@pytest.mark.parametrize(
    "error, window, advised",
    [(-0.15, 0, False), (0.21, 0, False), (-0.3, 0, True), (0.5, 0, True), (-0.45, 0.5, True)],
)
def test_a_clock_error_is_fitted_or_named_with_its_cure(edges, fit, error, window, advised):
    log = smi([readings(edges, window=window, interval=0.07)])
    found = fit(log, "--shift", f"{error}s")
    advice = re.findall(r"try --shift (\S+s)", " ".join(found["notes"]))
    assert bool(advice) == advised
    if advised:
        assert abs(float(advice[0][:-1])) < 0.1
        total = found["total"]["joules"]["value"]
        assert total == pytest.approx(40 * np.dot([0.2, 0.6, 0.3], WATTS), rel=0.03)
        found = fit(log, "--shift", advice[0])
        assert "--shift" not in " ".join(found["notes"])
    assert values(found["kinds"][0]["watts"]) == pytest.approx(WATTS, abs=15)


def covers(figure, right):
    return abs(figure["value"] - right) <= max(15, figure["error"])


@pytest.mark.parametrize("error", [0.25, -0.25, 0.3, -0.35, 0.45])
def test_a_lag_beyond_the_bound_gives_no_wrong_watts(edges, fit, error):
    found = fit(smi([readings(edges, window=0.5, interval=0.07)]), "--shift", f"{error}s")
    assert all(map(covers, found["kinds"][0]["watts"].values(), WATTS))


def test_the_intervals_of_phases_that_share_a_power_cover_their_own(tmp_path, fit):
    edges = write_run(tmp_path / "run", steps=200, load=0.05, compute=0.15, rate=48e6)
    found = fit(smi([readings(edges, window=1)]), "--bandwidth", "0.1x")
    assert all(map(covers, found["kinds"][0]["watts"].values(), WATTS))
    assert covers(found["prediction"]["total"]["joules"], 400 * np.dot([0.05, 0.15, 0.5], WATTS))
    total = found["total"]["joules"]
    assert total["error"] < 0.03 * total["value"]


@pytest.mark.parametrize(
    "header, options",
    [
        ("timestamp,a,b", ["--columns", "timestamp,watts,watts"]),
        ("timestamp,gpu0_watts,GPU 1 power [W]", []),
    ],
)
def test_a_column_for_each_gpu_is_a_sensor_for_each(edges, fit, header, options):
    rows = [f"{stamp(time)},100,300\n" for time, _ in readings(edges)]
    found = fit(f"{header}\n{''.join(rows)}", *options)
    joules = [sensor["joules"]["value"] for sensor in found["sensors"]]
    assert joules == pytest.approx([2200, 6600], rel=0.01)


@pytest.mark.parametrize("devices", [[""], ["0, ", "1, "]])
@pytest.mark.parametrize("degrees", [28, 40])
def test_without_a_header_the_only_cell_in_watts_is_the_power(edges, fit, devices, degrees):
    rows = [
        f"{stamp(time)}, {device}90 %, {degrees + number % 4}, 1980, 300.50 W\n"
        for number, (time, _) in enumerate(readings(edges))
        for device in devices
    ]
    joules = [sensor["joules"]["value"] for sensor in fit("".join(rows))["sensors"]]
    assert joules == pytest.approx([300.5 * 22] * len(devices))


def test_a_log_too_sparse_to_fit_still_gives_its_total(edges, fit):
    found = fit("time,watts\n" + "".join(f"{stamp(time)},300\n" for time in range(1, 22, 5)))
    assert found["sensors"][0]["joules"]["value"] == pytest.approx(300 * 22)
    assert found["kinds"] == [] and "node1 used 6,600 J" in " ".join(found["notes"])


def test_short_pauses_of_a_fast_logger_are_no_gaps(edges, fit):
    pauses = np.random.default_rng(0).choice([0.004, 0.03], 4000, p=[0.9, 0.1])
    rows = [f"{stamp(time)},300\n" for time in pauses.cumsum()]
    (sensor,) = fit("time,watts\n" + "".join(rows))["sensors"]
    assert sensor["joules"]["value"] == pytest.approx(300 * 22)


def test_a_power_far_above_every_reading_is_refused(edges, fit):
    with pytest.raises(InputError, match="does not bear out a power for preprocessing"):
        fit(smi([readings(edges, window=1.1)]), "--watts", "computing=10,comm=10")


@pytest.mark.parametrize("interval", [0.1, 0.5])
def test_readings_that_share_whole_second_stamps_are_all_measured(tmp_path, fit, interval):
    edges = write_run(tmp_path / "run", steps=10, load=1.3, compute=3.1, rate=1.2e6)
    log = re.sub(r"(:\d\d)\.\d{3}", r"\1", smi([readings(edges, interval=interval, noise=0)]))
    for text in (log, log + log):
        found = fit(text)
        (sensor,), right = found["sensors"], 10 * np.dot([1.3, 3.1, 2], WATTS)
        assert sensor["joules"]["value"] == pytest.approx(right, rel=0.02)
        assert sensor["covered_share"]["value"] > 0.98
    assert values(found["kinds"][0]["watts"]) == pytest.approx(WATTS, abs=25)


def test_a_phase_that_the_log_missed_is_refused_until_it_is_stated(tmp_path, fit):
    edges = write_run(tmp_path / "run", steps=10, load=2, compute=20, rate=4e5)
    log = smi([[sample for sample in readings(edges) if 3 < sample[0] < 22.1]])
    with pytest.raises(InputError, match="--watts preprocessing=…,communicating=…"):
        fit(log)
    watts = fit(log, "--watts", "pre=90,comm=150")["kinds"][0]["watts"]
    assert values(watts) == pytest.approx(WATTS, abs=10)


def headless(text):
    return text.partition("\n")[2]


FORMS = {
    "as printed": str,
    "no units": lambda text: text.replace(" W\n", "\n"),
    "no header": headless,
    "neither": lambda text: headless(text).replace(" W\n", "\n"),
    "semicolons": lambda text: re.sub(r"(\d)\.(\d)", r"\1,\2", text.replace(", ", ";")),
    "tabs": lambda text: text.replace(", ", "\t"),
    "a title": lambda text: "Power of node1, run 7\n\n" + text,
    "its header again": lambda text: text.replace("\n2026", "\n" + text[:39] + "2026", 9),
    "milliwatts": lambda text: re.sub(r"\.(\d\d) W", r"\g<1>0 mW", text),
    "a limit beside it": lambda text: text.replace("W]", "W], power.limit [W]").replace(
        " W\n", " W, 700.00 W\n"
    ),
    "zones": lambda text: re.sub(r"(\d{4})/(..)/(..) (\S+),", r"\1-\2-\3T\4+08:00,", text),
    "a named zone": lambda text: re.sub(r"(\.\d{3}),", r"\1 GMT+08,", text),
    "a date column": lambda text: re.sub(r"(/\d\d) ", r"\1, ", "date, " + text),
    "its command above it": lambda text: "nvidia-smi --query-gpu=x,timestamp,power.draw,y\n" + text,
    "a complaint": lambda text: text.replace("W\n", "W\nUnable to determine the handle\n", 3),
    "buses": lambda text: re.sub(r", ([01]), ", r", 00000000:\1B:00.0, ", text).replace(
        "index", "pci.bus_id"
    ),
    "a killed logger": lambda text: text[: text.rindex(",") + 3],
}


@pytest.mark.parametrize("form", FORMS)
def test_a_log_of_several_gpus_is_read_in_any_form(edges, fit, form):
    logs = [readings(edges, watts, noise=0) for watts in (WATTS, OTHER, (1, 1, 1))]
    found = fit(FORMS[form](smi(logs, ["NVIDIA H100", "NVIDIA A100", "NVIDIA H100"])))
    assert [values(kind["watts"]) for kind in found["kinds"]] == [
        pytest.approx(watts, abs=3) for watts in (WATTS, OTHER)
    ]
    assert "No rank ran on node1 device 2" in " ".join(found["notes"])


def test_gaps_are_left_out_of_what_was_measured_and_not_of_the_estimate(edges, fit):
    log = [sample for sample in readings(edges, noise=0) if not 2.2 < sample[0] < 11]
    lines = smi([log]).splitlines(keepends=True)
    lines[-22:] = [re.sub(r"[\d.]+ W", "[N/A]", line) for line in lines[-22:]]
    found = fit("".join(lines))
    whole, (sensor,) = 20 * np.dot([0.2, 0.6, 0.3], WATTS), found["sensors"]
    assert sensor["covered_share"]["value"] == pytest.approx(0.5, abs=0.02)
    assert sensor["joules"]["value"] == pytest.approx(whole / 2, rel=0.03)
    assert found["total"]["joules"]["value"] == pytest.approx(2 * whole, rel=0.01)
    for words in ("has gaps", "22 rows with no reading", "No log covers rank 1"):
        assert words in " ".join(found["notes"])


@pytest.mark.parametrize("origin, scale, gap", [(EPOCH, 1, ","), (EPOCH, 1000, " "), (0, 1, ";")])
def test_plain_times_and_watts_are_a_whole_hosts(edges, fit, origin, scale, gap):
    log = readings(edges, noise=0)
    found = fit("".join(f"{(origin + t) * scale:.4f}{gap}{2 * w}\n" for t, w in log))
    assert values(found["kinds"][0]["watts"]) == pytest.approx(WATTS, abs=3)


def test_logs_are_matched_to_hosts(tmp_path):
    edges = write_run(run := tmp_path / "run", steps=20, hosts=["n1.example", "n10"])
    for name, watts in (("power-n10.csv", OTHER), ("first.csv", WATTS)):
        (tmp_path / name).write_text(smi([readings(edges, watts)], [name]))
    found = energy(run, "--power", tmp_path / "power-n10.csv", f"n1={tmp_path}/first.csv")
    assert [rank["kind"] for rank in found["ranks"]] == ["first.csv", "power-n10.csv"]
    with pytest.raises(InputError, match="say which this log is of"):
        energy(run, "--power", tmp_path / "first.csv")
    with pytest.raises(InputError, match="rank 1 has two sensors"):
        energy(run, "--power", tmp_path / "power-n10.csv", tmp_path / "power-n10.csv")


def test_a_log_from_another_zone_is_refused_with_the_shift_that_cures_it(edges, fit):
    log = smi([[(t - 8 * 3600, w) for t, w in readings(edges, noise=0)]])
    with pytest.raises(InputError, match=r"no sample lies within the run.*\+8h to --shift"):
        fit(log)
    assert values(fit(log, "--shift", "+8h")["kinds"][0]["watts"]) == pytest.approx(WATTS, abs=3)


@pytest.mark.parametrize(
    "spoil, cause",
    [
        (lambda text: re.sub(r"[\d.]+ W", "[N/A]", text), "every power is missing"),
        (lambda text: text.replace(" W\n", " MiB\n", 1), r"csv:2: '.* MiB' is not a power"),
        (lambda text: text.replace("2026/", "26/"), "csv:2: .* is not a time"),
        (lambda text: text.replace("power.draw", "power.limit"), "lacks a time or a power"),
        (lambda text: re.sub(r", (\d|index),", ",", text), "log `index` too"),
        (lambda text: re.sub(r", (\d, .*|index, name),", ",", text), "come in bursts"),
        (lambda text: headless(text).replace(" W\n", " W, 700.00 W\n"), "--columns"),
        (lambda text: "".join(text.splitlines(keepends=True)[:6]), "has 5 samples"),
        (lambda text: f"time,gpu,watts\n{stamp(1)},5,100\n", "device 5, and the run was on"),
        (lambda text: text.replace(" W\n", " " * 9000 + "!\n", 1), "csv:2: .* is not a power"),
        (
            lambda text: text.replace(" W\n", " " * 20_000 + "W\n", 1),
            "csv:2: longer than the limit",
        ),
        (lambda text: "time,watts\n46095.54,300\n46095.55,300\n", "spreadsheet's day numbers"),
        (lambda text: "", "found no times with watts"),
    ],
)
def test_a_log_that_cannot_be_used_is_refused_with_the_cause(edges, fit, spoil, cause):
    with pytest.raises(InputError, match=cause):
        fit(spoil(smi([readings(edges, seed=seed) for seed in (0, 1)])))
