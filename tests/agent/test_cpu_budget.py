"""How often the sidecar looks at connections, on simulated clocks."""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from isn_agent.daemon import sidecar
from isn_agent.flows.activity import IDLE_TICK_SECONDS
from isn_agent.settings import Enforce


def pauses_after(costs, monkeypatch):
    """Given the CPU seconds that each look takes, return the pause that follows it."""
    clock = SimpleNamespace(wall=100.0, cpu=0.0)
    pauses = []

    def read():
        cost = costs[len(pauses)]
        clock.wall += cost
        clock.cpu += cost
        return {}

    async def sleep(seconds):
        clock.wall += seconds
        pauses.append(seconds)
        if len(pauses) == len(costs):
            raise asyncio.CancelledError

    time = SimpleNamespace(monotonic=lambda: clock.wall, process_time=lambda: clock.cpu)
    monkeypatch.setattr(sidecar, "time", time)
    monkeypatch.setattr(sidecar, "asyncio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(sidecar.connections, "read", read)
    options = sidecar.Options(list, Mock(), Enforce(True, True))
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(sidecar.Sidecar(Mock(), options, set, None, 38).run())
    return pauses


def test_after_a_short_burst_looks_take_a_fiftieth_of_a_core(monkeypatch):
    pauses = pauses_after([0.01] * 200, monkeypatch)
    assert pauses[:4] == [IDLE_TICK_SECONDS] * 4
    assert 100 * 0.01 / sum(pauses[100:]) == pytest.approx(0.02, rel=0.05)


def test_very_costly_looks_still_come_every_second_and_leave_no_debt(monkeypatch):
    pauses = pauses_after([0.2] * 50 + [0.0001] * 5, monkeypatch)
    assert 0.5 < max(pauses) < 1
    assert pauses[51:] == [IDLE_TICK_SECONDS] * 4
