"""Unnumbered parallel links between FRR's routers, which answer from one address for all."""

import json

import pytest

from tests.lab.flows import announced, check_steering, isn, lab_with_sink
from tests.support.processes import eventually

NAMES_PORTS = "net/ipv4/icmp_errors_extension_mask"


@pytest.mark.lab
@pytest.mark.sysctl(NAMES_PORTS)
def test_they_are_said_to_look_alike_until_routers_name_their_ports(tmp_path):
    def checks():
        return {c["name"]: c for c in json.loads(isn(lab, "doctor", "--json").stdout)["fabric"]}

    with lab_with_sink(tmp_path, "parallel", "--fabric", "bgp") as lab:
        assert "RFC 5837" in eventually(lambda: checks().get("parallel links"))["next_step"]
        with announced(lab, [25_000], can_reconnect=True) as assignments:
            assert "answers from one address for its 2 links" in assignments["25000"]["reason"]
        for router in ("leaf1", "leaf2", "spine1", "spine2"):
            lab.output(router, "sh", "-c", f"echo 1 >/proc/sys/{NAMES_PORTS}")
        lab.kill_controller()
        lab.start_controller()
        eventually(lambda: checks()["hash"]["result"] == "works")
        assert "parallel links" not in checks()
        check_steering(lab)
