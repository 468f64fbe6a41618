"""`isn controller --config`."""

import json
import logging
import shutil
import signal

import pytest
from typer.testing import CliRunner

from isn_controller import daemon, logs
from isn_controller.errors import InputError
from isn_tools.cli.main import build_app
from tests.support import processes
from tests.support.processes import ROOT

BASE = "topology: leaf-spine-8\nlisten: 127.0.0.1:0\nopenflow: 127.0.0.1:0\n"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Return what the daemon would be started with."""
    setups = []

    def note(setup, edges):
        edges.switch_listener.close()
        setups.append(setup)

    monkeypatch.setattr(daemon, "run", note)
    monkeypatch.setattr(logs, "configure", lambda _: None)
    monkeypatch.setattr(signal, "pthread_sigmask", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "etc").mkdir()

    def start(text, *flags, **variables):
        (tmp_path / "etc/c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        words = ["controller", "--config", "etc/c.yaml", *flags]
        environment = {"ISN_TLS": None, "ISN_SNMP": None} | variables
        app = build_app(["controller"])
        done = CliRunner().invoke(app, words, env=environment, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return setups.pop()

    return start


@pytest.mark.parametrize(
    "text",
    [
        BASE + "lease: 30s\nprobe_rate: 7\nobserve: true\ntake_over: [leaf1, leaf2]\n",
        BASE + "--lease: 30\nProbe-Rate: '7'\nobserve: Yes\ntake over: leaf1, leaf2",
        ("---\n# ISN\n" + BASE + "lease: 30 s\nprobe-rate: 7 # a second\nobserve: on\n")
        .replace("\n", "\r\n")
        .encode("utf-16")
        + "take_over:\r\n- leaf1\r\n- leaf2".encode("utf-16-le"),
    ],
    ids=["clean", "typed", "windows"],
)
def test_a_file_gives_what_the_flags_would(start, text):
    setup = start(text)
    assert (setup.settings.lease_seconds, setup.settings.probe_rate) == (30, 7)
    assert setup.settings.observe is True
    assert setup.openflow.take_over == {"leaf1", "leaf2"}


def test_flags_and_variables_win_and_the_log_says_so(start, tmp_path, caplog):
    caplog.set_level(logging.INFO, "isn_controller")
    (tmp_path / "mine.yaml").write_text("community: mine")
    (tmp_path / "mine.yaml").chmod(0o600)
    text = BASE + "lease: 30\nobserve: true\ntake_over: leaf1\nsnmp: absent.yaml\nheadroom: 0.1"
    flags = ["--lease", "9", "--no-observe", "--take-over", "leaf2"]
    setup = start(text, *flags, ISN_SNMP="mine.yaml")
    assert (setup.settings.lease_seconds, setup.settings.headroom) == (9, 0.1)
    assert not setup.settings.observe
    assert setup.openflow.take_over == {"leaf2"}
    assert "etc/c.yaml:4: lease is not used, since the command line sets it" in caplog.messages
    assert "etc/c.yaml:7: snmp is not used, since ISN_SNMP sets it" in caplog.messages
    with pytest.raises(InputError, match=r"^--lease 0 is out of range"):
        start(text, "--lease", "0")


def test_paths_start_at_the_files_folder(start, tmp_path):
    shutil.copy(ROOT / "topologies/rail-4x2.yaml", tmp_path / "etc/fabric.yaml")
    shutil.copy(ROOT / "topologies/fat-tree-4.yaml", tmp_path / "fabric.yaml")
    assert start(BASE.replace("leaf-spine-8", "fabric.yaml")).source == "etc/fabric.yaml"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("leese: 3", "unknown key 'leese'; did you mean lease?"),
        ("config: other.yaml", "unknown key 'config'"),
        ("--listen: 127.0.0.1:1", "listen repeats line 2"),
        ("lease: soon", "lease: "),
        ("lease: 2h", "lease 7200 is out of range"),
        ("headroom: 0,1", "headroom: "),
        ("observe: perhaps", "observe: "),
        ("log_format: xml", "log_format: "),
        ("probe: true", "probe goes with --observe"),
        ("http: localhost", "'localhost' is not an address"),
        ("http: 0.0.0.0:0", "http 0.0.0.0:0 reaches beyond this machine"),
        ("http: [a, b]", "http takes one value, and not a list"),
        ("take_over: *", "quote a value like '*'"),
        ("take_over: leaf9", "leaf9"),
        ("tls:", "tls has no value"),
        ("tls: absent", "etc/absent"),
        ('state: "a\\0b"', "cannot be printed"),
        ("switches: []", "belongs in a topology file"),
        ("etcd_password: hunter2", "takes no secrets"),
        ("snmp: {community: hunter2}", "takes no secrets"),
        ("snmp: hunter2", "not the secret itself"),
        ("state: etcd://root:hunter2@127.0.0.1:1", "takes no secrets"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_no_secret_is_repeated(start, line, message):
    with pytest.raises(InputError, match=r"^etc/c\.yaml:4: ") as caught:
        start(BASE + line)
    assert message in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_a_file_in_another_format_is_told_the_right_one(start):
    with pytest.raises(InputError, match=r"c\.yaml:1: write each setting as `name: value`"):
        start('topology = "leaf-spine-8"\nlease = 3\n')


@pytest.mark.slow
def test_the_daemon_runs_from_the_sample(tmp_path):
    sample = (ROOT / "deploy/controller.yaml").read_text().replace(":9180", ":0")
    (file := tmp_path / "controller.yaml").write_text(sample.replace(": text", ": json"))
    with processes.daemon("leaf-spine-8", "--config", file) as process:
        assert process.url and "observing" in process.said()
        first = json.loads(process.said().splitlines()[0])
    assert first["message"] == f"{file}:3: topology is not used, since the command line sets it"
