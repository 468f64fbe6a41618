"""Keeping ISN's traffic from switches that it leaves alone, or that refuse their routes.

A switch that forwards by others' rules may flood. With ISN's routes round it, that makes a loop.
So no route leads to one, unless it is a stub.
"""

from collections.abc import Mapping

from isn_controller.allocator.graph import Graph
from isn_controller.routing.health import Cause
from isn_controller.routing.network import Network
from isn_controller.southbound.openflow.switch import Peers, ProgrammedSwitch


def quarantine(network: Network, switches: Mapping[int, ProgrammedSwitch], now: float) -> None:
    graph, health = network.cabled.graph, network.health
    alone = {index for index, switch in switches.items() if switch.left_alone}
    stubs = {index for index in alone if _is_stub(graph, switches[index], alone)}
    aside = {}
    for index, switch in switches.items():
        barred, to_stubs = set(), set()
        for link in switch.links if index not in alone else ():
            far = int(graph.head[link])
            # What an earlier controller found holds until both switches have been read.
            was_barred = health.set_aside.get(link // 2) is Cause.FOREIGN
            if far in stubs:
                to_stubs.add(link)
            elif far in alone or (was_barred and not (switch.was_read and switches[far].was_read)):
                barred.add(link)
                aside[link // 2] = Cause.FOREIGN
            elif switch.routes_refused and far >= 0 and graph.tier[index] > 1:
                aside.setdefault(link // 2, Cause.REFUSED)
            if far in alone and health.verdict(link // 2):  # no beacon will clear it
                health.judge(link // 2, None, now)
        switch.set_peers(Peers(frozenset(barred), frozenset(to_stubs)))
    health.put_aside(aside)


def _is_stub(graph: Graph, switch: ProgrammedSwitch, alone: set[int]) -> bool:
    """Tell whether a leaf's floods all end at once.

    It gets only packets for its own hosts. A spine that gets one back has only the port that it
    came in by, and OpenFlow sends nothing there.
    """
    spines = [far for far in graph.head[switch.links].tolist() if far >= 0]
    return bool(
        graph.tier[switch.index] == 1
        and graph.tiers <= 2
        and len(set(spines)) == len(spines)
        and alone.isdisjoint(spines)
    )
