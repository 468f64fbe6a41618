"""Routers whose hash no source port can steer.

Each case has a lab of its own: a controller remembers the changes of hash that it has seen.
"""

import pytest

from tests.lab.flows import announced, lab_with_sink
from tests.support.processes import eventually

pytestmark = pytest.mark.lab


@pytest.mark.parametrize(
    ("policy", "cause"), [(0, "ignores the source port"), (1, "is not repeatable")]
)
def test_a_hash_that_cannot_be_steered_is_found_out(tmp_path, policy, cause):
    with lab_with_sink(tmp_path, "two-hosts", "--fabric", "routed") as lab:
        setting = f"echo {policy} > /proc/sys/net/ipv4/fib_multipath_hash_policy"
        lab.output("leaf1", "sh", "-c", setting)
        with announced(lab, range(26_000, 26_004), can_reconnect=True):

            def explained():
                reasons = [flow["reason"] for flow in lab.flows() if flow["state"] == "fallen_back"]
                # Under policy 0 the hash takes one of the four where it was planned.
                return sum(f"leaf1 {cause}" in reason for reason in reasons) >= 3

            eventually(explained)
