"""`isn place` and its files."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from isn_controller.errors import InputError
from isn_tools.cli.main import build_app
from isn_tools.hostlists import compress, expand

SITES = """version: 1
switches: [{name: a}, {name: b}]
hosts:
  - {name: a1.example, nics: [{name: e, ip: 10.0.0.1}], site: north, gpus: 8, power: 0.7kW}
  - {name: a2.example, nics: [{name: e, ip: 10.0.0.2}], site: north, gpus: 8, power: 700 W}
  - {name: b1, nics: [{name: e, ip: 10.0.1.1}], site: south, gpus: 4, power: 300}
links:
  - {endpoints: ["a1.example:e", "a:1"], rate: 100G}
  - {endpoints: ["a2.example:e", "a:2"], rate: 100G}
  - {endpoints: ["b1:e", "b:1"], rate: 100G}
  - {endpoints: ["a:9", "b:9"], rate: 10G}
"""


@pytest.fixture
def place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ISN_CONTROLLER", raising=False)

    def place(options, topology="leaf-spine-8", **files):
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        words = ["place", "--topology", topology, *options.split()]
        done = CliRunner().invoke(build_app(), words, catch_exceptions=False)
        return json.loads(done.stdout) if "--json" in words else done.stdout

    return place


def test_sites_form_one_pool_and_are_crossed_only_when_they_must_be(place):
    near = place("--gpus 12 --json", "sites", sites=SITES)
    assert (near["hosts"], near["gpus"]) == (["a1.example", "a2.example"], [6, 6])
    assert near["step_joules"] == pytest.approx(12 * 700 * near["step_seconds"])
    far = place("--gpus 20 --json", "sites")
    assert far["network_seconds"] == pytest.approx(10 * near["network_seconds"])
    assert "the link from a:9 to b:9 (10Gbps) is full" in far["reasons"][1]
    assert place("--gpus 2 --site South --format slurm", "sites") == "b1\n"


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("slurm", "a1.example,a2.example\n"),
        ("mpi", "a1.example slots=2\na2.example slots=1\n"),
        ("srun", "a1.example\na1.example\na2.example\n"),
        ("torchrun", "a1.example\na2.example\n"),
    ],
)
def test_host_files(place, form, text):
    assert place(f"--hosts A[2,1] --gpus 3 --format {form}", "sites", sites=SITES) == text


@pytest.mark.parametrize(
    "text",
    [
        "17 h[1-2,5]\n",
        "Running jobs\n\n   JOBID NODELIST\n17 H[1-2],h5.example.org\n18\n19 (Resources)\n",
        '\ufeffjob;hosts;pattern\r\n17;"h1,h2,h5";All_Reduce\r\n',
        "h1\nh2  # in repair\nh5\n20 cpu[1-9]\n",
        "17 nodes h[1-2,5]  # the source and destination of backups\n18_[1-100%4]\n",
        "JOBID NAME ST NODES NODELIST(REASON)\n9 h3 PD 1 (Nodes h4 are down)\n17 h3 R 3 h[1-2,5]\n",
        "job,src,dst\n17,h1,h2\n17,h2,h5\n",
    ],
)
def test_running_jobs_as_people_write_them(place, text):
    found = place("--gpus 5 --running jobs --json", jobs=text)
    assert sorted(found["hosts"]) == ["h3", "h4", "h6", "h7", "h8"]


@pytest.mark.parametrize(
    ("options", "files", "cause"),
    [
        ("", {}, "give --gpus or --layout, or --hosts"),
        ("--gpus 9", {}, "1 accelerator short"),
        ("--hosts h1,h99", {}, "unknown host 'h99'"),
        ("--hosts h[1-2] --gpus 3", {}, "needs 3, and --hosts gives 2"),
        ("--hosts h[1-99999999999]", {}, "more than 1,000,000 hosts"),
        ("--gpus 1 --memory 80", {}, "needs a unit"),
        ("--gpus 1 --running jobs", {"jobs": "\n1 h[1-"}, "jobs:2: .* bracket"),
        ("--gpus 1 --running jobs", {"jobs": "mine gpu7"}, "names no host of the topology"),
        ("--gpus 1 --topology t", {"t": SITES.replace("300", "lots")}, "host b1: power 'lots'"),
    ],
)
def test_bad_input_gets_its_cause(place, options, files, cause):
    with pytest.raises(InputError, match=cause):
        place(options, **files)


@given(
    st.lists(st.sampled_from(["a", "a8", "a9", "a08", "a09", "a10", "a099", "a100", "b1", "b2x"]))
)
def test_a_node_list_keeps_its_hosts_and_their_order(names):
    assert expand(compress(names)) == names


def test_a_queue_with_nothing_on_this_fabric_leaves_all_hosts_free(place):
    found = place("--gpus 8 --running jobs --json", jobs="17 cpu[01-04]\n18_[1-3]\n")
    assert len(found["hosts"]) == 8 and "left out: cpu01" in found["notes"][-1]


def test_node_lists_are_written_as_slurm_writes_them():
    assert compress(["n08", "n09", "n10", "n12", "login"]) == "n[08-10,12],login"


@pytest.mark.parametrize(
    ("options", "running", "fragmentation"),
    [
        ("--gpus 6", "", 0),  # one leaf is full, and the other must be entered
        ("--gpus 2", "", 0),
        ("--gpus 1", "a h1\nb h5\n", 0),  # what other jobs have scattered is not its doing
        ("--hosts h[1-4]", "a h5\n", 0),
        ("--hosts h[1,5]", "", 4 / 6),  # it could have left a leaf of four alone
        ("--hosts h[1,2,5,6]", "", 1),
        ("--hosts h[2,5]", "a h1\n", 4 / 5),
    ],
)
def test_fragmentation_is_what_tighter_packing_would_save(place, options, running, fragmentation):
    found = place(f"{options} --running jobs --json", jobs=running)
    assert found["fragmentation"] == pytest.approx(fragmentation)


@pytest.mark.parametrize(
    "words",
    [
        "place --layout dp=4 --layout dp=2",
        "place --gpus 2 --running a --running b",
        "plan --flows a.csv --flows b.csv",
    ],
)
def test_a_second_input_does_not_replace_the_first(words):
    done = CliRunner().invoke(build_app(), [*words.split(), "--topology", "leaf-spine-8"])
    assert "is given 2 times" in str(done.exception)
