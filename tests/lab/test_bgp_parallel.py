"""Unnumbered parallel links between FRR's routers, which answer from one address for all."""

import json

import pytest

from tests.lab import planting
from tests.lab.flows import announced, check_steering, isn, lab_with_sink
from tests.support.browser import browser, texts
from tests.support.page import check_page, tile
from tests.support.processes import eventually

pytestmark = pytest.mark.lab
NAMES_PORTS = "net/ipv4/icmp_errors_extension_mask"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with lab_with_sink(tmp_path_factory.mktemp("lab"), "parallel", "--fabric", "bgp") as lab:
        yield lab


def test_the_page_has_every_concern_of_status_on_real_routers(lab):
    def status():
        return json.loads(isn(lab, "status", "--json").stdout)

    with browser() as chromium, planting.cut(lab, "leaf1:2"):
        chromium.get(lab.state["page"])
        eventually(lambda: "1 out of service" in tile(chromium, "links")[0])
        eventually(lambda: texts(chromium, "figcaption b") == ["Measured load"])
        assert "link leaf1:2 - spine1:1 is down" in check_page(chromium, status)
        assert tile(chromium, "routers")[0].startswith("4 of 4 routers answer SNMP")
    eventually(lambda: {link["state"] for link in lab.links()} == {"up"})


@pytest.mark.sysctl(NAMES_PORTS)
def test_they_are_said_to_look_alike_until_routers_name_their_ports(lab):
    def checks():
        return {c["name"]: c for c in json.loads(isn(lab, "doctor", "--json").stdout)["fabric"]}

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
