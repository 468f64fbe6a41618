"""Fitting pins into the switches' tables."""

from typing import NamedTuple

import numpy as np

from isn_controller.allocator.ecmp import Cones, new_cones, spread
from isn_controller.allocator.graph import (
    NO_LINK,
    NO_SWITCH,
    UNPROGRAMMED,
    BoolArray,
    Graph,
    IntArray,
)
from isn_controller.allocator.jit import leaf_kernel


class PinRequests(NamedTuple):
    src: IntArray
    dst: IntArray
    paths: IntArray
    #: The flow's ACKs are pinned too, wherever a switch is programmed.
    has_acks: BoolArray
    #: The flow's source port can be chosen, so an unprogrammed switch need not stop it.
    free_port: BoolArray


def admit(graph: Graph, requests: PinRequests, order: IntArray, room: IntArray) -> IntArray:
    """Grant requests in the given order, taking their rules from `room`.

    Return, by request, the switch that had no room for it, or NO_SWITCH.
    """
    blocker = np.full(len(requests.src), NO_SWITCH, np.int32)
    needs = np.empty(2 * requests.paths.shape[1], np.int32)
    _admit(graph, new_cones(graph), requests, order, room, needs, blocker)
    return blocker


@leaf_kernel
def _admit(
    graph: Graph,
    cones: Cones,
    requests: PinRequests,
    order: IntArray,
    room: IntArray,
    needs: IntArray,
    blocker: IntArray,
) -> None:
    src, dst, paths, has_acks, free_port = requests
    for f in order:
        count = 0
        for back in range(1 + has_acks[f]):
            size = spread(graph, cones, dst[f] if back else src[f], src[f] if back else dst[f])
            for link in paths[f]:
                switch = NO_SWITCH if link == NO_LINK else graph.head[link]
                choices = 0
                for i in range(size if switch != NO_SWITCH else 0):
                    choices += graph.head[cones.link[i] ^ 1] == switch
                if choices < 2 or (room[switch] == UNPROGRAMMED and (back or free_port[f])):
                    continue
                if room[switch] > 0:
                    room[switch] -= 1
                    needs[count] = switch
                    count += 1
                elif blocker[f] == NO_SWITCH:
                    blocker[f] = switch
        for i in range(count if blocker[f] != NO_SWITCH else 0):
            room[needs[i]] += 1
