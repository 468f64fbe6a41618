import pytest

from tests.support.processes import free_port, run, run_json


def test_a_generated_fabric_checks(tmp_path):
    options = "--leaves 4 --spines 2 --rails 2 --parallel 2 --hosts-per-leaf 8 --uplink-rate 50G"
    (path := tmp_path / "f.yaml").write_text(
        run("isn", "topology", "generate", *options.split()).stdout
    )
    summary = run_json("isn", "topology", "check", path)
    assert (summary["hosts"], summary["nics"], summary["links"]) == (16, 32, 48)
    assert (summary["version"], summary["oversubscription"]) == (1, 4)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("isn topology check nowhere.yaml", "no such file; the shipped fabrics are"),
        ("isn topology check .", "Is a directory"),
        ("isn topology generate --fat-tree 5", "even port count"),
        ("isn topology generate --pods 2", "need cores"),
        ("isn topology generate --leaves 0", "leaves: should be greater than or equal to 1"),
        ("isn controller --topology leaf-spine-8 --headroom nan", "--headroom is NaN"),
        ("isn controller --topology leaf-spine-8 --listen here", "is not an address"),
        ("isn-lab run --modes ecmp,magic", "unknown mode 'magic'"),
        ("isn-lab run --report /nowhere/report.html", "its folder is missing"),
    ],
)
def test_bad_input_exits_2_with_its_cause(command, cause):
    done = run(*command.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr and "Traceback" not in done.stderr


def test_with_no_controller_flows_says_where_it_looked():
    done = run("isn", "flows", "--controller", address := f"127.0.0.1:{free_port()}")
    assert done.returncode == 1 and address in done.stderr
