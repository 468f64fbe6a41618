"""How soon new flows have their pins in real Open vSwitch bridges, which have no hosts."""

import asyncio
import multiprocessing
import socket
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from struct import pack
from typing import Any

from os_ken.ofproto import ofproto_v1_3 as ofp

from benchmarks import load
from benchmarks.core import openflow
from benchmarks.core.comparison import Comparison, Release
from tests.support.crowd import announce_at_once, fabric, permutations

_ALL_RULES = pack(
    "!H6xB3xII20xHH4x", ofp.OFPMP_FLOW, ofp.OFPTT_ALL, ofp.OFPP_ANY, ofp.OFPG_ANY, ofp.OFPMT_OXM, 4
)


def of_many_agents(comparison: Comparison) -> None:
    seconds = _confirmed_seconds(comparison, comparison.current)
    if comparison.baseline:
        sooner = _confirmed_seconds(comparison, comparison.baseline) / seconds
        comparison.check("confirmed: times as soon as by the baseline", sooner, ">=", 3)


def of_one_job(comparison: Comparison) -> None:
    rate = _pins_per_second(comparison, comparison.current)
    comparison.check("new pins a second", rate, ">=", 60_000)
    if comparison.baseline:
        _pins_per_second(comparison, comparison.baseline)


def _confirmed_seconds(comparison: Comparison, release: Release) -> float:
    leaves = max(32 // comparison.shrink, 2)
    hosts = 32 * leaves
    shape = f"leaves: {leaves}, spines: 8, hosts_per_leaf: 32"
    # gRPC's asyncio client cannot move to a second event loop, so each run has its own process.
    with (
        fabric(shape, isn=release.command) as (_, process),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        answered, settled = pool.submit(_announce, process.address, hosts).result()
    comparison.note(
        f"{release.name}, {hosts:,} agents of 16 flows at once (emulated): all are answered in "
        f"{answered:.2f} s, and confirmed in {settled:.2f} s"
    )
    return settled


def _announce(address: str, hosts: int) -> tuple[float, float]:
    return asyncio.run(announce_at_once(address, permutations(hosts, 16)))


def _pins_per_second(comparison: Comparison, release: Release) -> float:
    intents = [intent for own in permutations(128, 250 // comparison.shrink) for intent in own]
    with fabric(load.RULES_FABRIC, isn=release.command) as (bridges, process):
        written, _ = load.submit(bridges, process, intents)
        rate = load.per_second(written)
        comparison.note(f"{release.name} (emulated): {rate:,.0f} pins a second, first to last")
        if release is comparison.current:
            process.kill()
            process.wait()
            ceiling = load.per_second(_replay(bridges))
            comparison.note(f"the same pins, replayed with no controller: {ceiling:,.0f} a second")
    return rate


def _replay(bridges: Any) -> list[float]:
    """Delete the pins, add them again from ready bytes, and return when each was written."""
    with ExitStack() as stack:
        sockets = []
        additions = []
        for name in bridges.names:
            sock = stack.enter_context(socket.socket(socket.AF_UNIX))
            sock.connect(f"{bridges.folder}/{name}.mgmt")
            sock.sendall(openflow.message(ofp.OFPT_HELLO))
            pages = _exchange(sock, openflow.message(ofp.OFPT_MULTIPART_REQUEST, 0, _ALL_RULES))
            pins = [
                rule for page in pages for rule in openflow.read_flow_stats(page) if rule.is_pin
            ]
            _exchange(sock, _flow_mods(ofp.OFPFC_DELETE_STRICT, pins))
            sockets.append(sock)
            additions.append(_flow_mods(ofp.OFPFC_ADD, pins))
        if bridges.pins():
            raise RuntimeError("some pins were not deleted")
        with ThreadPoolExecutor(len(sockets)) as pool:
            list(pool.map(_exchange, sockets, additions))
    return load.pin_times(bridges)


def _flow_mods(command: int, rules: Sequence[openflow.Rule]) -> bytes:
    return b"".join(openflow.write_flow_mod(command, rule) for rule in rules)


def _exchange(sock: socket.socket, request: bytes) -> list[bytes]:
    """Send messages, wait until they are carried out, and return the pages of any list."""
    sock.sendall(request + openflow.message(ofp.OFPT_BARRIER_REQUEST))
    buffer = bytearray()
    pages: list[bytes] = []
    while data := sock.recv(1 << 16):
        buffer += data
        for kind, _, body in openflow.take_messages(buffer):
            if kind == ofp.OFPT_BARRIER_REPLY:
                return pages
            if kind == ofp.OFPT_ERROR:
                raise RuntimeError(f"the bridge refused a message: {body[:4].hex()}")
            if kind == ofp.OFPT_MULTIPART_REPLY:
                pages.append(body[8:])
    raise ConnectionError("the bridge hung up")
