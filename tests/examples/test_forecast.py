import json
import os
import runpy
import subprocess
import sys
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

from isn_controller.errors import InputError
from tests.support.processes import ROOT, free_port, run, started

FOLDER = ROOT / "examples" / "forecast"
sys.path.append(str(FOLDER))

from model import Features  # noqa: E402
from scoring import near_zero, score, split_by_time  # noqa: E402
from series import generate, read_series  # noqa: E402
from table import MAX_BYTES  # noqa: E402

BACKEND = "synccl"
START = datetime(2024, 1, 11)
START_S = 1_704_931_200
LOADS = [980 + 7.25 * hour for hour in range(72)]


def rows(spelling="{t:%Y-%m-%d %H:%M},{load}", loads=LOADS, minutes=60):
    lines = []
    for number, load in enumerate(loads):
        t = START + timedelta(minutes=minutes * number)
        german = f"{load:,}".translate(str.maketrans(",.", ".,"))
        unix = START_S + 60 * minutes * number
        lines.append(spelling.format(t=t, load=load, german=german, unix=unix))
    return lines


CLEAN = rows()


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(lines, **options):
        path = Path("load.csv")
        path.write_bytes("\n".join(lines).encode())
        return read_series(path, **options)

    return read


SAVED = {
    "clean": ["time,load", *CLEAN],
    "no header": CLEAN,
    "BOM and CRLF": ["\ufefftime,load\r", *(f"{row}\r" for row in CLEAN)],
    "title, units and total": [
        "Meter 7",
        "Saved,2024-02-01",
        "",
        "time,load",
        ",MW",
        *CLEAN,
        "Total,9",
    ],
    "empty rows": ["time,load", ",", *CLEAN[:9], "", *CLEAN[9:]],
    "newest first": ["time,load", *reversed(CLEAN)],
    "two exports joined": ["time,load", *CLEAN[:40], "time,load", *CLEAN[30:]],
    "German": ["Zeit;Last", *rows("{t:%d.%m.%Y %H:%M};{german}")],
    "American": ["Time,MW", *rows('{t:%m/%d/%y %I:%M:%S %p},"{load:,}"')],
    "tabs and month names": ["time\tMW", *rows("{t:%A, %B %d, %Y %H:%M}\t{load}")],
    "ISO with an offset": ["time,MW", *rows("{t:%Y-%m-%dT%H:%M:%S}.000+01:00,{load}")],
    "compact": ["time,MW", *rows("{t:%Y%m%d%H%M},{load}")],
    "Unix time": ["time,MW", *rows("{unix},{load}")],
    "date and time": ["Date,Time,MW", *rows("{t:%d-%b-%Y,%H:%M},{load}")],
    "date and hour": ["Date,Hour,MW", *rows("{t:%Y/%m/%d},{t.hour},{load}")],
    "start and end": ["from,to,MW", *rows("{t},2030-01-01 00:00,{load}")],
    "weather": ["time,Temperature,DEMAND", *rows("{t},3.5,{load}")],
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(read, name):
    series = read(SAVED[name])
    assert (series.start_s, series.step_s, series.load.tolist()) == (START_S, 3600, LOADS)
    assert series.measured.all()


@pytest.mark.parametrize("minutes", [5, 10, 15, 30])
def test_the_interval_comes_from_the_file(read, minutes):
    series = read(rows(minutes=minutes))
    assert (series.per_day, series.load.tolist()) == (1440 // minutes, LOADS)


def test_hour_24_is_the_next_midnight(read):
    series = read(["2024-01-10 23:00,1", "2024-01-10 24:00,2", "2024-01-11 01:00,3"])
    assert (series.start_s, series.load.tolist()) == (START_S - 3600, [1, 2, 3])


def test_load_columns_are_summed_and_named(read):
    lines = ["time,Wind,Zone 1 Power,Zone 2  Power", *rows("{t},5,{load},100")]
    assert read(lines).load[0] == 1080
    assert read(lines).notes == (
        "times from 'time'; load summed from 'Zone 1 Power', 'Zone 2 Power'",
    )
    assert read(lines, load=["zone*", "ZONE 2 POWER"]).load[0] == 1080
    assert read(lines, load=["wind", "zone 2 power"], time=["TIME"]).load[0] == 105


def test_options_settle_what_is_ambiguous(read):
    lines = ["11/01/2024 00:00;1,250", "11/01/2024 01:00;990"]
    series = read(lines, dates="day-first", decimal="point")
    assert (series.start_s, series.load.tolist()) == (START_S, [1250, 990])
    series = read(lines, dates="month-first", decimal="comma")
    assert (series.start_s, series.load.tolist()) == (START_S + 295 * 86_400, [1.25, 990])


def test_a_repeated_hour_is_averaged(read):
    assert read([*CLEAN, "2024-01-11 00:00,1000"]).load.tolist() == [990, *LOADS[1:]]


def test_gaps_are_filled_from_the_past(read):
    series = read([*CLEAN[:30], "2024-01-12 06:00,n/a", *CLEAN[33:]])
    assert np.flatnonzero(~series.measured).tolist() == [30, 31, 32]
    assert series.load[30:34].tolist() == [LOADS[29], LOADS[29], LOADS[8], LOADS[33]]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "1: no row has a date and a load"),
        (["t,a,b", *rows("{t},1,2")], "1: cannot tell .* 't', 'a', 'b' with --load"),
        (["t,temperature,load", *rows("{t},1,")], "1: cannot tell which column is the load"),
        (["t,load,load forecast", *rows("{t},1,2")], "1: .* may not be parts of one load"),
        (["t,temperature,load", *rows("{t},1,2 kW")], "2: '2 kW' in 'load' is not a load"),
        (rows("{t:%d/%m/%Y %H:%M},1")[:24], "1: .* give --dates day-first or --dates month-first"),
        (
            ["13/01/2024 00:00,1", "01/14/2024 00:00,1"],
            "2: .* is not day-first, as the dates above",
        ),
        ([*CLEAN[:5], "2024-02-30 00:00,1", *CLEAN[5:]], "6: '2024-02-30 00:00' is not a date"),
        (rows("{t};1,250"), "1: '1,250' .* could be 1250 or 1.25; give --decimal"),
        ([*CLEAN, "2024-01-14 00:00,1e999"], "73: '1e999' .* is not a load"),
        ([*CLEAN, "2024-01-14 00:00,1,5"], "73: 3 cells under 2 columns"),
        ([*CLEAN[:5], '2024-01-14 00:00,"1', *CLEAN[5:]], "6: .* a quote that is not closed"),
        ([*CLEAN, "2024-01-14 00:20,1"], "73: this time is not a multiple of 60 minutes"),
        ([*CLEAN, "2042-01-14 00:00,1"], "73: 100% of the samples are missing.* from line 72"),
        ([*CLEAN, *rows("{t},1")], "74: line 2 has the same time and another load"),
        (rows(minutes=1440), "2: samples are 1440 minutes apart"),
    ],
)
def test_a_fault_is_named_with_its_line(read, lines, message):
    with pytest.raises(InputError, match=f"^load.csv:{message}"):
        read(lines)


def test_a_file_must_be_small_and_utf_8(tmp_path):
    path = tmp_path / "load.csv"
    path.write_bytes("time,load\n°C".encode("latin-1"))
    with pytest.raises(InputError, match=":2: not UTF-8 text; save it as UTF-8"):
        read_series(path)
    path.write_bytes(b"\n" * 500_001)
    with pytest.raises(InputError, match="more than 500,000 lines"):
        read_series(path)
    os.truncate(path, MAX_BYTES + 1)
    with pytest.raises(InputError, match="larger than the limit of 32 MiB"):
        read_series(path)


def test_a_series_needs_six_weeks_and_some_load(read):
    with pytest.raises(InputError, match="too short, at 3 whole days; give 42 or more"):
        split_by_time(read(CLEAN))
    with pytest.raises(InputError, match="the held-out part has only gaps and zeros"):
        split_by_time(read(rows(loads=[1] * 1600 + [0] * 400)))


def test_the_split_is_by_time_and_scores_no_gap(read):
    lines = rows(loads=[1] * 2000)
    del lines[1700]
    split = split_by_time(read(lines))
    assert [(part[0], part[-1]) for part in split] == [(360, 1399), (1400, 1599), (1600, 1999)]
    assert set(range(1600, 2000)) - set(split.held_out) == {1700, 1700 + 24, 1700 + 168}


def test_zero_loads_count_in_nrmse_alone():
    actual = np.array([100.0, 200, 0, 100])
    assert score(actual, np.array([110.0, 190, 10, 90])) == pytest.approx((25 / 3, 0.1))
    assert near_zero(actual).tolist() == [2]


def test_a_forecast_reads_nothing_from_its_origin_on():
    series = generate()
    split = split_by_time(series)
    day = np.arange(300 * 24, 301 * 24)
    origins = series.midnight(day)
    assert set(origins) == {day[0]}

    def inputs(changed_from):
        load = np.where(np.arange(len(series.load)) < changed_from, series.load, 0)
        return Features(replace(series, load=load), split.training).inputs(day, origins)

    assert inputs(day[0]).equal(inputs(len(series.load)))
    assert not inputs(day[0] - 1).equal(inputs(len(series.load)))


def test_a_bad_file_ends_the_command_with_one_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py", "absent.csv"])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(FOLDER / "train.py"), run_name="__main__")
    message = "absent.csv: No such file or directory\n"
    assert capsys.readouterr() == ("", message)


def test_utf_16_reads_the_same(tmp_path):
    path = tmp_path / "load.csv"
    path.write_text("\n".join(SAVED["German"]), encoding="utf-16")
    assert read_series(path).load.tolist() == LOADS


def test_the_plot_never_replaces_the_loads(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = "\n".join(rows(loads=LOADS * 20))
    Path("load.csv").write_text(text)
    Path("plot.svg").symlink_to("load.csv")
    monkeypatch.setattr(sys, "argv", ["train.py", "load.csv", "--plot", "plot.svg"])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(FOLDER / "train.py"), run_name="__main__")
    dist.destroy_process_group()
    assert "it is the input load.csv" in capsys.readouterr().err
    assert Path("load.csv").read_text() == text


@pytest.mark.slow
def test_two_ranks_train_the_forecaster_that_one_process_does(tmp_path):
    command = ["python", FOLDER / "train.py", "--steps", 60, "--backend", BACKEND]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    alone = run(*command, "--plot", "alone.svg", cwd=tmp_path, env=env)
    assert alone.returncode == 0, alone.stderr

    env |= {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    options = {"cwd": tmp_path, "stdout": subprocess.PIPE}
    with (
        started(*command, "--json", env={**env, "RANK": "0"}, **options) as first,
        started(*command, "--json", env={**env, "RANK": "1"}, **options) as second,
    ):
        assert second.communicate(timeout=120)[0] == ""
        pair = json.loads(first.communicate(timeout=120)[0])
        assert first.returncode == second.returncode == 0

    assert (pair["version"], pair["series"]["generated"], pair["training"]["ranks"]) == (1, True, 2)
    table = {
        line[:12].strip().replace(" ", "_"): line[12:].replace("%", "").split()
        for line in alone.stdout.splitlines()[4:7]
    }
    for name, errors in pair["scores"].items():
        assert errors["mape_percent"] == pytest.approx(float(table[name][0]), abs=0.0051)
        assert errors["nrmse"] == pytest.approx(float(table[name][1]), abs=0.000051)
    for measure, error in pair["scores"]["forecaster"].items():
        assert error < 0.8 * min(
            pair["scores"][name][measure] for name in ("last_week", "yesterday")
        )
    assert f"step {pair['time_to_accuracy']['step']} beat last week's load" in alone.stdout
    assert alone.stdout.startswith("generated series: 8,736 samples")
    assert "generated series" in (tmp_path / "alone.svg").read_text()
    assert (tmp_path / "forecast.png").read_bytes().startswith(b"\x89PNG")
