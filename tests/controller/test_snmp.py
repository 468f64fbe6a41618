"""Reading routers that wrap, cache, restart and fall silent. Model routers, in virtual time."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from isn_controller.diagnosis.routers import router_faults
from isn_controller.errors import InputError
from isn_controller.routing.network import Network
from isn_controller.southbound.snmp import mib, polling
from isn_controller.southbound.snmp.client import RouterError
from isn_controller.southbound.snmp.credentials import read_snmp_credentials
from isn_controller.southbound.snmp.driver import SnmpDriver
from tests.support.fabrics import clos
from tests.support.roce_jobs import VirtualLoop
from tests.support.snmp_routers import Typed, managed, model_routers, parts

RATE_BPS = 60e9
OUT = mib.IF_HC_OUT_OCTETS


class ModelClient:
    def __init__(self, router):
        self._router = router

    async def _wait(self):
        self._router.requests += 1
        await asyncio.sleep(6 if self._router.is_silent else self._router.answer_seconds + 0.001)
        if self._router.is_silent:
            raise RouterError("does not answer SNMP")

    def _value(self, oid):
        found = self._router.value(oid)
        return found.value if isinstance(found, Typed) else found

    def close(self):
        pass

    async def get(self, oids, at_once=None):
        await self._wait()
        return list(map(self._value, oids))

    async def walk(self, column):
        await self._wait()
        rows = [oid for oid in self._router.values if oid.startswith(f"{column}.")]
        return {parts(oid[len(column) + 1 :]): self._value(oid) for oid in rows}


class Site:
    def __init__(self, monkeypatch, interval=None):
        self.clock = SimpleNamespace(now=1000.37)
        self.loop = VirtualLoop(self.clock)
        plain = clos(leaves=2, spines=2, hosts_per_leaf=2)
        self.fabric = managed(plain, [f"192.0.2.{number}" for number in range(4)])
        self.routers = model_routers(self.fabric, clock=self.loop.time)
        clients = {each.switch.management: ModelClient(each) for each in self.routers.values()}
        monkeypatch.setattr(polling, "SnmpClient", lambda address, _: clients[address])
        self.network = Network(self.fabric)
        self.driver = SnmpDriver(interval, self.network)
        self.poller = polling.Poller(None, lambda: None)
        self.loop.call_soon(self.poller.serve, self.driver)

    def wait(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))
        self.network.update(self.clock.now)

    def state(self, port):
        return self.network.link_states(self.clock.now)[self.fabric.link_from[port] // 2]

    def bps(self, port):
        return self.network.unmanaged.known_bps(self.clock.now)[self.fabric.link_from[port]]

    def watch(self, port, seconds):
        return np.array([self.wait(1) or self.bps(port) for _ in range(seconds)])

    def status(self, name):
        return next(each for each in self.driver.status() if each.name == name)


@pytest.fixture
def site(monkeypatch, request, caplog):
    site = Site(monkeypatch, getattr(request, "param", None))
    yield site
    site.poller.serve(None)
    site.wait(0)
    site.loop.close()
    assert not any(record.exc_info for record in caplog.get_records("call"))


def test_states_loads_and_cabling_are_read(site):
    assert site.state("leaf1:3") == "unknown" and np.isnan(site.bps("leaf1:3"))
    site.routers["leaf1"].set_rate(OUT, "3", RATE_BPS / 8)
    site.routers["leaf1"].set_rate(mib.IF_HC_IN_OCTETS, "1", RATE_BPS / 16)
    site.wait(15)
    assert set(site.network.link_states(site.clock.now)) == {"up"}
    assert site.bps("leaf1:3") == pytest.approx(RATE_BPS, rel=0.001)
    assert site.bps("h1:eth0") == pytest.approx(RATE_BPS / 2, rel=0.001)
    assert site.bps("leaf1:4") == 0
    assert len(site.driver.cabling.confirmed) == 8


@pytest.mark.parametrize("site", [4, 10], indirect=True)
@pytest.mark.parametrize("cache_seconds", [1, 3, 5, 7.3, 10])
def test_a_router_that_refreshes_its_counters_now_and_then_gives_true_rates(site, cache_seconds):
    router = site.routers["leaf1"]
    router.cache_seconds = cache_seconds
    site.wait(20)
    router.set_rate(OUT, "3", RATE_BPS / 8)
    site.wait(65)
    assert site.watch("leaf1:3", 60) == pytest.approx(RATE_BPS, rel=0.015)
    router.set_rate(OUT, "3", 10)
    site.wait(45)
    assert site.bps("leaf1:3") < 1000


def test_a_cache_is_soon_asked_only_just_before_it_is_refreshed(site):
    for router in site.routers.values():
        router.set_rate(OUT, "1", RATE_BPS / 8)
    site.routers["leaf1"].cache_seconds = 3
    site.wait(30)
    for router in site.routers.values():
        router.requests = 0
    site.wait(120)
    assert site.routers["leaf1"].requests < 1.5 * site.routers["leaf2"].requests


def test_a_cache_that_is_too_slow_to_watch_never_shows_a_busy_link_as_idle(site):
    router = site.routers["leaf1"]
    router.cache_seconds = 30
    router.set_rate(OUT, "3", RATE_BPS / 8)
    site.wait(200)
    seen = site.watch("leaf1:3", 200)
    assert not np.isnan(seen).all() and np.nanmin(seen) > 0.5 * RATE_BPS


def test_a_cache_that_is_first_read_under_a_running_job_shows_no_false_rate(site):
    router = site.routers["leaf1"]
    router.cache_seconds = 30
    router.meters[OUT, "3"].total = 1 << 40
    router.set_rate(OUT, "3", RATE_BPS / 8 / 4)
    seen = site.watch("leaf1:3", 200)
    # Its refreshes cannot be timed, so the first means are rough.
    assert RATE_BPS / 8 < np.nanmin(seen) <= np.nanmax(seen) < RATE_BPS / 2


def test_a_counter_that_wraps_gives_its_rate_and_one_that_is_cleared_gives_none(site):
    meter = site.routers["leaf1"].meters[OUT, "3"]
    meter.total = (1 << 64) - int(RATE_BPS / 8 * 30)
    meter.set_rate(RATE_BPS / 8, site.clock.now)
    site.wait(15)
    assert site.watch("leaf1:3", 30) == pytest.approx(RATE_BPS, rel=0.001)
    meter.total, meter.since = 0, site.clock.now
    seen = site.watch("leaf1:3", 30)
    assert np.isnan(seen).any() and seen[-1] == pytest.approx(RATE_BPS, rel=0.001)
    assert seen[~np.isnan(seen)] == pytest.approx(RATE_BPS, rel=0.001)


def test_a_router_that_restarts_with_other_indices_is_followed(site):
    router = site.routers["leaf1"]
    router.set_rate(OUT, "3", RATE_BPS / 8)
    site.wait(30)
    router.restart(first_index=102)
    router.set_rate(OUT, "4", RATE_BPS / 8)
    site.wait(20)
    assert (site.bps("leaf1:3"), site.bps("leaf1:4")) == (0, pytest.approx(RATE_BPS, rel=0.001))


def test_a_cut_shows_within_an_interval(site):
    site.wait(10)
    site.routers["leaf1"].down.add("3")
    site.wait(4)
    assert (site.state("leaf1:3"), site.state("leaf1:4")) == ("down", "up")


def test_a_silent_router_is_unknown_and_not_down_and_holds_up_no_other(site):
    site.wait(10)
    site.routers["leaf1"].is_silent = True
    site.routers["leaf2"].answer_seconds = 1.5
    site.wait(12)
    assert site.state("leaf1:1") == "unknown" and np.isnan(site.bps("leaf1:3"))
    assert (site.state("leaf1:3"), site.state("leaf2:1")) == ("up", "up")
    assert site.status("leaf1").failure and not site.network.health.out
    site.routers["spine1"].down.add("1")
    site.wait(4)
    assert site.state("leaf1:3") == "down"
    site.routers["leaf1"].is_silent = False
    site.wait(20)
    assert site.state("leaf1:1") == "up" and site.bps("leaf1:4") == 0


def test_what_a_router_said_before_it_fell_silent_is_forgotten(site):
    site.routers["leaf1"].down |= {"1", "3"}
    site.wait(10)
    site.routers["leaf1"].is_silent = True
    site.wait(20)
    site.wait(2)
    assert (site.state("leaf1:1"), site.state("leaf1:3")) == ("unknown", "up")


@pytest.mark.parametrize("ending", ["", ".101"])
def test_ports_that_were_missing_for_a_moment_are_soon_found_again(site, ending):
    router = site.routers["leaf1"]
    site.wait(15)
    whole = router.values
    router.values = {
        oid: value
        for oid, value in whole.items()
        if not (oid.startswith(("1.3.6.1.2.1.2.", "1.3.6.1.2.1.31.")) and oid.endswith(ending))
    }
    site.wait(6)
    assert site.state("leaf1:1") == "unknown"
    router.values = whole
    site.wait(30)
    assert site.state("leaf1:1") == "up"


def test_loads_go_on_when_the_busiest_link_is_cut(site):
    router = site.routers["leaf1"]
    router.set_rate(OUT, "3", RATE_BPS / 8)
    router.set_rate(OUT, "4", RATE_BPS / 16)
    site.wait(60)
    router.down.add("3")
    router.set_rate(OUT, "3", 0)
    router.set_rate(OUT, "4", 1.5 * RATE_BPS / 8)
    site.wait(9)
    assert not site.bps("leaf1:3") > 0
    assert site.bps("leaf1:4") == pytest.approx(1.5 * RATE_BPS, rel=0.001)


def test_a_port_is_found_by_its_alias(site):
    router = site.routers["leaf1"]
    index = router.index["1"]
    router.values |= {f"{mib.IF_NAME}.{index}": b"etp1", f"{mib.IF_ALIAS}.{index}": b"1"}
    site.wait(10)
    assert site.state("leaf1:1") == "up"


def test_what_a_router_lacks_is_unknown_and_is_named(site):
    router = site.routers["leaf1"]
    router.links["other"] = router.links.pop("1")
    router.hidden = OUT, mib.IF_HC_IN_OCTETS, "1.0.8802"
    router.restart()
    router.values[f"{mib.IF_HIGH_SPEED}.{router.index['3']}"] = 25_000
    site.wait(15)
    assert list(router_faults(site.status("leaf1"))) == [
        "leaf1 lacks ports that the topology names: 1; its own have names like 4",
        "leaf1 runs ports slower than the topology says: 3 at 25Gbps",
        "leaf1 gives no 64-bit counters, so what it sends is unknown",
        "leaf1 gives no LLDP-MIB, so where its cables lead is unknown",
    ]
    assert np.isnan(site.bps("leaf1:3"))
    assert (site.state("leaf1:1"), site.state("leaf1:2")) == ("unknown", "up")


def test_values_of_the_wrong_type_are_unknown(site):
    router = site.routers["leaf1"]
    names = f"{mib.IF_NAME}.", f"{mib.IF_TYPE}.", mib.SYS_UP_TIME
    router.values = {k: v if k.startswith(names) else b"\xff\x1b" for k, v in router.values.items()}
    site.wait(15)
    assert np.isnan(site.bps("leaf1:3")) and not site.network.health.out
    assert site.state("leaf1:1") == "unknown"


@pytest.mark.parametrize("hosts_speak_lldp", [True, False])
def test_swapped_cables_are_named(site, hosts_speak_lldp):
    site.wait(10)
    leaf = site.routers["leaf1"]
    leaf.hosts_speak_lldp = hosts_speak_lldp
    leaf.hears = {"1": ("h2", "eth0"), "2": ("h1", "eth0")}
    leaf.rebuild()
    site.wait(10)
    miswired = site.driver.cabling.miswired
    assert {site.fabric.port_names[link]: to for link, to in miswired.items()} == {
        "leaf1:1": "h2:eth0",
        "leaf1:2": "h1:eth0",
        "h1:eth0": "leaf1:2",
        "h2:eth0": "leaf1:1",
    }


def test_errors_are_rising_while_they_come_and_an_old_count_is_not(site):
    router = site.routers["spine1"]
    router.meters[mib.IF_IN_ERRORS, "2"].total = 5000
    router.meters[mib.IF_IN_ERRORS, "1"].total = (1 << 32) - 100
    site.wait(30)
    assert not site.network.errors.rising(site.clock.now)
    router.set_rate(mib.IF_IN_ERRORS, "1", 10)
    site.wait(30)
    ((link, _),) = site.network.errors.rising(site.clock.now)
    assert site.fabric.port_names[link] == "leaf1:3"
    assert site.network.errors.per_second(site.clock.now)[0][link] == pytest.approx(10, rel=0.05)
    router.set_rate(mib.IF_IN_ERRORS, "1", 0)
    site.wait(80)
    assert not site.network.errors.rising(site.clock.now)


SECRET = "s3cretw0rd"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (SECRET, "it takes `community"),
        (f"{SECRET}: x", "1: unknown key"),
        (f"community: *{SECRET}", "1: cannot be read as YAML"),
        (f"community: [{SECRET}]", "must be text"),
        (f"community: {SECRET}\nuser: u", "not both"),
        (f"user: u\nauth: {SECRET}\nauth_password: {SECRET}", "auth must be one of"),
        ("user: u\nauth: sha\nauth_password: short", "8 characters"),
        (f"user: u\nprivacy: aes\nprivacy_password: {SECRET}", "privacy needs auth"),
    ],
)
def test_no_message_repeats_a_secret(tmp_path, text, cause):
    (file := tmp_path / "snmp.yaml").touch(0o600)
    file.write_text(text)
    with pytest.raises(InputError, match=cause) as caught:
        read_snmp_credentials(file)
    assert SECRET not in str(caught.value)


def test_a_secret_is_refused_from_a_public_file_or_in_place_of_one(tmp_path):
    (file := tmp_path / "snmp.yaml").write_text(f"Community: {SECRET}")
    file.chmod(0o644)
    with pytest.raises(InputError, match="chmod o-r"):
        read_snmp_credentials(file)
    file.chmod(0o640)
    assert SECRET not in repr(credentials := read_snmp_credentials(file))
    assert credentials.community == SECRET
    with pytest.raises(InputError, match="not the secret itself") as caught:
        read_snmp_credentials(tmp_path / SECRET)
    assert SECRET not in str(caught.value)
