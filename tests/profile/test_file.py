import pytest

from isn_controller.errors import InputError
from isn_tools.profile.file import load_profile
from isn_tools.profile.profile import Part, Pattern, Profile
from tests.support import manual

RING = "pattern: ring\nbytes: 2GB\n"


@pytest.fixture
def load(tmp_path):
    def load(text):
        (path := tmp_path / "job.yaml").write_text(text)
        return load_profile(path)

    return load


@pytest.mark.parametrize(
    "text",
    [
        f"version: 1\n{RING}compute: 350ms",
        "Pattern: All_Reduce\r\nBYTES: 2000 MB\r\nCompute: 0.35 seconds\r\n",
        f"{RING}step: 500ms\ncommunication: 30%",
        f"{RING}step: 0.5s\ncommunication: .3\ncompute: 350ms",
        "compute: 350ms\nparts:\n- {pattern: allgather, bytes: 1GB}\n- {pattern: DP, bytes: 1e9}",
        '{"parts": [{"pattern": "ring", "bytes_per_step": 2000000000}], "compute_seconds": 0.35,'
        ' "step_seconds": null, "notes": ["text"]}',
    ],
)
def test_spellings_of_one_profile(load, text):
    assert load(text) == Profile((Part(Pattern.RING, 2e9),), pytest.approx(0.35))


def test_the_manuals_examples_are_read(load):
    seconds = [load(text).compute_seconds for text in manual.blocks("docs/profiles.md", "yaml")]
    assert seconds == pytest.approx([0.35, 0.84])


def test_a_mixed_job(load):
    text = """
        hosts: 16
        speed: 989TFLOPS
        step: unknown
        communication: 40%
        parts:
          - {pattern: all2all, bytes: 64MiB}
          - {pattern: Pipeline, bytes: 1 kB}
    """
    parts = Part(Pattern.ALL_TO_ALL, 64 << 20), Part(Pattern.PIPELINE, 1000)
    assert load(text) == Profile(parts, 0.0, 16, 989.0)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", ":1: not a profile"),
        (f"{RING}version: 2", ":3: version is '2'"),
        ("pattern: rnig\nbytes: 1GB", ":1: pattern 'rnig' is not one of .* did you mean ring"),
        ("pattern: [ring, incast]\nbytes: 1GB", ":1: .* under `parts`"),
        ("pattern: ring", ":1: bytes is missing"),
        ("pattern: ring\nbytes: unknown", ":2: bytes is unknown"),
        ("pattern: ring\nbytes: 2Gb", ":2: .* bits or bytes"),
        (f"{RING}bytes_per_step: 1", ":3: bytes_per_step repeats bytes"),
        (f"{RING}compute: 350", ":3: compute 350 has no unit"),
        (f"{RING}compute: -1s", ":3: .* not a time"),
        (f"{RING}compute: 1e999s", ":3: .* limit"),
        (f"{RING}comptue: 1s", ":3: unknown key 'comptue'; did you mean compute"),
        (f"{RING}step: 1s", ":3: .* `communication: 30%`"),
        (f"{RING}step: 1s\ncommunication:", ":4: communication is empty"),
        (f"{RING}step: 1s\ncommunication: 30", ":4: .* like 30%"),
        (f"{RING}step: 1s\ncompute: 2s", ":4: compute is longer"),
        (f"{RING}step: 1s\ncommunication: 10%\ncompute: 0.5s", ":5: .* leave 900ms"),
        (f"{RING}hosts: 1", ":3: hosts '1' must be"),
        (f"{RING}parts: []", ":1: give pattern inside"),
        ("parts: [ring]", ":1: parts needs a list"),
        ("parts:\n- {pattern: ring, bytes: 1GB}\n- pattern: incast", ":3: bytes is missing"),
    ],
)
def test_a_bad_profile_is_refused_with_its_line(load, text, cause):
    with pytest.raises(InputError, match=f"job.yaml{cause}"):
        load(text)
