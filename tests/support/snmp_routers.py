"""Model routers that answer SNMPv2c on loopback, and can misbehave. tests/lab has real snmpd."""

import selectors
import socket
import threading
import time
from bisect import bisect_right
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from isn_controller.southbound.snmp import mib
from isn_controller.topology.addressing import other_end
from isn_controller.topology.fabric import Fabric

COMMUNITY = "model-secret"
COUNTER, GAUGE, TICKS, COUNTER_64, ADDRESS = 0x41, 0x42, 0x43, 0x46, 0x40
_GET, _RESPONSE = 0xA0, 0xA2
_GENERAL_ERROR = 5
_NO_SUCH_INSTANCE, _END_OF_VIEW = b"\x81\x00", b"\x82\x00"
_ERROR_COLUMNS = mib.IF_OUT_ERRORS, mib.IF_IN_ERRORS, mib.IF_OUT_DISCARDS, mib.IF_IN_DISCARDS
_LOOPBACK_INDEX = 9000


class Typed(NamedTuple):
    tag: int
    value: object


def parts(oid):
    return tuple(map(int, oid.split(".")))


class Meter:
    """A counter that rises steadily."""

    __slots__ = ("per_second", "since", "total")

    def __init__(self):
        self.total = self.per_second = self.since = 0

    def at(self, now):
        return self.total + int(self.per_second * max(now - self.since, 0))

    def set_rate(self, per_second, now):
        self.total, self.per_second, self.since = self.at(now), per_second, now


class ModelRouter:
    """It names its ports as the topology does. `hears` gives other neighbours than those there."""

    def __init__(self, fabric, switch, links, clock=time.monotonic, first_index=101):
        self.fabric, self.switch, self.clock = fabric, fabric.topology.switches[switch], clock
        self.links = {fabric.ports[link].name: link for link in links}
        self.is_silent, self.cache_seconds, self.answer_seconds = False, 0, 0
        self.down, self.hears, self.hidden, self.requests = set(), {}, (), 0
        self.hosts_speak_lldp = True
        #: It answers genErr for these objects.
        self.failing = ()
        self.restart(first_index)

    def restart(self, first_index=101):
        self.started_at = self.clock()
        self.index = {name: first_index + place for place, name in enumerate(self.links)}
        columns = mib.IF_HC_OUT_OCTETS, mib.IF_HC_IN_OCTETS, *_ERROR_COLUMNS
        self.meters = {(column, name): Meter() for column in columns for name in self.links}
        self.rebuild()

    def set_rate(self, column, port, per_second):
        self.meters[column, port].set_rate(per_second, self.clock())

    def rebuild(self):
        """Call this after a change of `hears`, `hidden` or `hosts_speak_lldp`."""
        values = {
            mib.SYS_UP_TIME: lambda: Typed(TICKS, int(100 * (self.clock() - self.started_at))),
            mib.SYS_NAME: self.switch.name.encode(),
            mib.LLDP_CHASSIS_SUBTYPE: 7,
            mib.LLDP_CHASSIS: f"chassis-{self.switch.name}".encode(),
            mib.LLDP_LAST_CHANGE: Typed(TICKS, int(100 * self.clock()) % (1 << 32)),
        }
        if self.switch.ip:
            values |= _address(_LOOPBACK_INDEX, self.switch.ip, "255.255.255.255")
        for place, (name, link) in enumerate(self.links.items(), 1):
            values |= self._port(name, link) | self._neighbour(place, name, link)
        self.values = {oid: each for oid, each in values.items() if not oid.startswith(self.hidden)}
        self.order = sorted(map(parts, self.values))

    def be_like_sonic(self):
        """It has only the newer table of addresses, and eth0 leads to the management switch."""
        for oid in [each for each in self.values if each.startswith(mib.IP_ADDRESS_IF_INDEX)]:
            address = oid.removeprefix(f"{mib.IP_ADDRESS_IF_INDEX}.")
            index = self.values.pop(oid)
            mask = self.values.pop(f"{mib.IP_ADDRESS_NET_MASK}.{address}").value
            length = int.from_bytes(mask, "big").bit_count()
            prefix = _oid_bytes(f"1.3.6.1.2.1.4.32.1.5.{index}.1.4.{address}.{length}")
            self.values[f"{mib.NEW_ADDRESS_IF_INDEX}.{address}"] = index
            self.values[f"{mib.NEW_ADDRESS_PREFIX}.{address}"] = Typed(*next(_fields(prefix)))
        self.values |= {
            f"{mib.IF_NAME}.10000": b"eth0",
            f"{mib.IF_TYPE}.10000": mib.ETHERNET,
            f"{mib.IF_OPER_STATUS}.10000": mib.UP,
            f"{mib.LLDP_REMOTE_CHASSIS}.7.10000.1": b"oob",
            f"{mib.LLDP_REMOTE_PORT}.7.10000.1": self.switch.name.encode(),
            f"{mib.LLDP_REMOTE_NAME}.7.10000.1": b"oob1",
            f"{mib.LLDP_REMOTE_CAPABILITIES}.7.10000.1": b"\x28",
        }
        self.order = sorted(map(parts, self.values))

    def value(self, oid):
        found = self.values.get(oid)
        return found() if callable(found) else found

    def following(self, oid_parts, count):
        at = bisect_right(self.order, oid_parts)
        return [".".join(map(str, each)) for each in self.order[at : at + count]]

    def _counter(self, meter, tag):
        now = self.clock()
        now -= now % self.cache_seconds if self.cache_seconds else 0
        return Typed(tag, meter.at(now) % (1 << (64 if tag == COUNTER_64 else 32)))

    def _port(self, name, link):
        rate_bps = self.fabric.topology.links[link // 2].rate_bps
        columns = {
            mib.IF_NAME: name.encode(),
            mib.IF_DESCR: f"port {name}".encode(),
            mib.IF_TYPE: mib.ETHERNET,
            mib.IF_OPER_STATUS: lambda: 2 if name in self.down else mib.UP,
            mib.IF_SPEED: Typed(GAUGE, int(min(rate_bps, (1 << 32) - 1))),
            mib.IF_HIGH_SPEED: Typed(GAUGE, int(rate_bps / 1e6)),
        }
        for column in (mib.IF_HC_OUT_OCTETS, mib.IF_HC_IN_OCTETS, *_ERROR_COLUMNS):
            tag = COUNTER if column in _ERROR_COLUMNS else COUNTER_64
            columns[column] = partial(self._counter, self.meters[column, name], tag)
        return {f"{column}.{self.index[name]}": value for column, value in columns.items()}

    def _neighbour(self, place, name, link):
        """LLDP numbers the ports from 1, unlike ifIndex."""
        fabric = self.fabric
        values = {f"{mib.LLDP_PORT}.{place}": name.encode()}
        node, port = self.hears.get(name, fabric.ports[link ^ 1])
        is_host = node in fabric.host_nics
        if own := fabric.far_address(link ^ 1):
            values |= _address(self.index[name], own, "255.255.255.254")
        if is_host:
            nic = fabric.nic(f"{node}:{port}")
            values |= _address(
                self.index[name], other_end(fabric.addresses[nic]), "255.255.255.254"
            )
            values[f"{mib.ARP_ADDRESS}.{self.index[name]}.{fabric.addresses[nic]}"] = mac_of(nic)
            if not self.hosts_speak_lldp:
                return values
        row = {
            mib.LLDP_REMOTE_CHASSIS_SUBTYPE: 7,
            mib.LLDP_REMOTE_CHASSIS: f"chassis-{node}".encode(),
            mib.LLDP_REMOTE_PORT_SUBTYPE: 3 if is_host else 7 - 2 * port.isdecimal(),
            mib.LLDP_REMOTE_PORT: mac_of(nic) if is_host else port.encode(),
            mib.LLDP_REMOTE_PORT_DESCRIPTION: port.encode() if is_host else b"to somewhere",
            mib.LLDP_REMOTE_NAME: f"{node}.example.net".encode(),
            mib.LLDP_REMOTE_CAPABILITIES: b"\x01" if is_host else b"\x28",
        }
        far = fabric.switch_index.get(node)
        if far is not None and (address := fabric.topology.switches[far].management):
            values[f"{mib.LLDP_REMOTE_ADDRESS}.7.{place}.1.1.4.{address.partition(':')[0]}"] = 2
        return values | {f"{column}.7.{place}.1": value for column, value in row.items()}


def mac_of(nic):
    return b"\x02\x00" + nic.to_bytes(4, "big")


def _address(index, address, mask):
    return {
        f"{mib.IP_ADDRESS_IF_INDEX}.{address}": index,
        f"{mib.IP_ADDRESS_NET_MASK}.{address}": Typed(ADDRESS, socket.inet_aton(mask)),
    }


def model_routers(fabric, names=None, **options):
    links = [[] for _ in fabric.topology.switches]
    for link, switch in enumerate(fabric.graph.tail.tolist()):
        if switch >= 0:
            links[switch].append(link)
    numbers = {name: fabric.switch_index[name] for name in names or fabric.switch_index}
    return {name: ModelRouter(fabric, n, links[n], **options) for name, n in numbers.items()}


def managed(fabric, addresses):
    switches = zip(fabric.topology.switches, addresses, strict=True)
    switches = tuple(switch._replace(dpid=None, management=at) for switch, at in switches)
    return Fabric(replace(fabric.topology, switches=switches))


def write_credentials(folder, community=COMMUNITY):
    (file := folder / "snmp.yaml").touch(0o600)
    file.write_text(f"community: {community}\n")
    return file


def _tlv(tag, body):
    size = len(body)
    return bytes([tag, size] if size < 128 else [tag, 0x82, size >> 8, size & 0xFF]) + body


def _fields(data):
    at = 0
    while at < len(data):
        tag, size, at = data[at], data[at + 1], at + 2
        if size > 127:
            size, at = int.from_bytes(data[at : at + size - 128], "big"), at + size - 128
        yield tag, data[at : at + size]
        at += size


def _encoded(value):
    tag, value = value if isinstance(value, Typed) else (2 if isinstance(value, int) else 4, value)
    if isinstance(value, int):
        value = value.to_bytes(value.bit_length() // 8 + 1, "big")
    return _tlv(tag, value)


@cache
def _oid_bytes(oid):
    first, second, *rest = parts(oid)
    body = bytearray()
    for number in (40 * first + second, *rest):
        groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
        body += bytes(each | 0x80 for each in groups[:0:-1]) + bytes(groups[:1])
    return _tlv(6, bytes(body))


@cache
def _oid_text(binding):
    numbers = [0]
    for byte in next(_fields(binding))[1]:
        numbers[-1] = numbers[-1] << 7 | byte & 0x7F
        numbers += [] if byte & 0x80 else [0]
    return ".".join(map(str, (*divmod(numbers[0], 40), *numbers[1:-1])))


def answer(router, request):
    ((_, message),) = _fields(request)
    (_, version), (_, community), (kind, body) = _fields(message)
    router.requests += 1
    if router.is_silent or community != COMMUNITY.encode():
        return None
    (_, number), _, (_, repetitions), (_, bindings) = _fields(body)
    oids = [_oid_text(binding) for _, binding in _fields(bindings)]
    if oids[0].startswith(router.failing):
        body = _tlv(2, number) + _encoded(_GENERAL_ERROR) + _encoded(1) + _tlv(0x30, bindings)
        return _tlv(0x30, _tlv(2, version) + _tlv(4, community) + _tlv(_RESPONSE, body))
    pairs = [(oids[0], _END_OF_VIEW)]
    if kind != _GET:
        oids = router.following(parts(oids[0]), int.from_bytes(repetitions, "big"))
    if oids:
        values = map(router.value, oids)
        encoded = (_NO_SUCH_INSTANCE if each is None else _encoded(each) for each in values)
        pairs = zip(oids, encoded, strict=True)
    listed = b"".join(_tlv(0x30, _oid_bytes(oid) + value) for oid, value in pairs)
    body = _tlv(2, number) + _encoded(0) + _encoded(0) + _tlv(0x30, listed)
    return _tlv(0x30, _tlv(2, version) + _tlv(4, community) + _tlv(_RESPONSE, body))


@contextmanager
def serving(fabric, port=0, names=None):
    """Give the fabric with its management addresses, and its routers by name.

    With a port, each router has an address of its own in 127.16.0.0/16. With names, only those
    routers have one.
    """
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        names, sockets = names or list(fabric.switch_index), []
        for number, _ in enumerate(names, 1):
            sockets.append(stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)))
            sockets[-1].bind(
                (f"127.16.{number >> 8}.{number & 0xFF}" if port else "127.0.0.1", port)
            )
        addresses = ("{}:{}".format(*sock.getsockname()) for sock in sockets)
        by_name = dict(zip(names, addresses, strict=True))
        fabric = managed(fabric, map(by_name.get, fabric.switch_index))
        routers = model_routers(fabric, names)
        for sock, router in zip(sockets, routers.values(), strict=True):
            selector.register(sock, selectors.EVENT_READ, router)
        stop = threading.Event()

        def serve():
            while not stop.is_set():
                for key, _ in selector.select(0.1):
                    request, peer = key.fileobj.recvfrom(65_536)
                    if response := answer(key.data, request):
                        key.fileobj.sendto(response, peer)

        thread = threading.Thread(target=serve)
        thread.start()
        stack.callback(thread.join)
        stack.callback(stop.set)
        yield fabric, routers
