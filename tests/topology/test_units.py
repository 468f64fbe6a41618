"""One reading of each quantity, in every file and option."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from isn_controller.errors import InputError
from isn_controller.topology import units
from isn_controller.topology.file import load_topology
from isn_tools.cli.main import build_app
from isn_tools.plan.csv_flows import read_csv
from isn_tools.profile.file import load_profile
from tests.support.fabrics import clos
from tests.support.recordings import energy, readings, smi, write_run

BITS = [
    "G",
    "g",
    "Gb",
    "gb",
    "Gbps",
    "gbps",
    "GBPS",
    "Gb/s",
    "gb/s",
    "GbE",
    "GBE",
    "Gbit",
    "GBit",
    "GBIT/S",
    "Gbits/sec",
]
BYTES = ["GB", "gB", "GB/s", "GB/S", "GB/sec", "GBps", "GBpS", "GBytes/s", "gbyte/s"]


@pytest.fixture
def rate_in_topology(tmp_path):
    def read(rate):
        shape = f"leaves: 1, spines: 1, hosts_per_leaf: 1, rate: {rate}"
        (tmp_path / "t.yaml").write_text(f"version: 1\nclos: {{{shape}}}")
        return load_topology(str(tmp_path / "t.yaml")).links[0].rate_bps

    return read


def demand(text):
    fabric = clos(leaves=1, spines=1, hosts_per_leaf=2)
    return read_csv(Path("f.csv"), f"src,dst,demand\nh1,h2,{text}", fabric).flows[0].demand_bps


@pytest.mark.parametrize("unit", BITS)
def test_a_rate_in_bits_is_read(rate_in_topology, unit):
    assert rate_in_topology(f"50{unit}") == demand(f"50 {unit}") == 50e9


@pytest.mark.parametrize("unit", BYTES)
def test_a_rate_in_bytes_is_refused_with_its_value_in_bits(rate_in_topology, unit):
    for read in (rate_in_topology, demand):
        with pytest.raises(InputError, match=r"counts bytes.* 400Gbps"):
            read(f"50 {unit}")


@pytest.mark.parametrize("text", ["1MB", "1B", "1MiB/s", "1GiBPS"])
def test_a_size_is_no_demand(text):
    with pytest.raises(InputError, match="counts bytes"):
        demand(text)


@pytest.mark.parametrize("text", ["1Gb", "1 Mb", "1Gib", "1Gbit", "8bits", "1Gbps", "1GB/s"])
def test_bits_and_rates_are_no_size(text):
    with pytest.raises(InputError):
        units.parse_size(text)


def test_other_quantities():
    sizes = ("2GB", "2gb", "2G", "2e9", "2000 Mbytes")
    assert {units.parse_size(text) for text in sizes} == {2e9}
    assert units.parse_size("64MiB") == 64 << 20
    assert {units.parse_power(text) for text in ("700", "700 watts", "0.7kW", "7e5mW")} == {700}
    assert units.parse_speed("1.5 PFLOP/s") == 1500
    assert units.parse_share("30 %") == units.parse_share(".3", bare=True) == 0.3
    assert [units.parse_factor(text) for text in ("0.5x", "2Gbps")] == [0.5, None]
    with pytest.raises(InputError, match="not a power"):
        units.parse_power("1MW")


@pytest.mark.parametrize(
    ("text", "seconds"), [("1h", 3600), ("500us", 5e-4), ("500 µs", 5e-4), ("2 Minutes", 120)]
)
def test_a_time_means_the_same_in_files_and_options(tmp_path, text, seconds):
    (tmp_path / "job.yaml").write_text(f"pattern: ring\nbytes: 1GB\ncompute: {text}")
    assert load_profile(tmp_path / "job.yaml").compute_seconds == pytest.approx(seconds)

    edges = write_run(tmp_path / "run", steps=10)
    log = tmp_path / "power.csv"
    log.write_text(smi([[(time - seconds, watts) for time, watts in readings(edges)]]))
    found = energy(tmp_path / "run", "--power", log, "--shift", text)
    assert found["sensors"][0]["covered_share"]["value"] > 0.98

    line = "{}:1:1 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] [{}] via NET/IB/0\n"
    (tmp_path / "nccl.log").write_text(line.format("a", "send") + line.format("b", "receive"))
    words = ["profile", "--nccl-log", str(tmp_path / "nccl.log"), "--step", text, "--json"]
    done = CliRunner().invoke(build_app(), words, catch_exceptions=False)
    assert json.loads(done.stdout)["step_seconds"] == pytest.approx(seconds)
