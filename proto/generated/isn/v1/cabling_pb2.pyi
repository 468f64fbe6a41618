from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ListNeighboursRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListNeighboursResponse(_message.Message):
    __slots__ = ("topology", "observing", "cables", "switches")
    TOPOLOGY_FIELD_NUMBER: _ClassVar[int]
    OBSERVING_FIELD_NUMBER: _ClassVar[int]
    CABLES_FIELD_NUMBER: _ClassVar[int]
    SWITCHES_FIELD_NUMBER: _ClassVar[int]
    topology: str
    observing: bool
    cables: _containers.RepeatedCompositeFieldContainer[CableCheck]
    switches: _containers.RepeatedCompositeFieldContainer[SwitchPorts]
    def __init__(self, topology: _Optional[str] = ..., observing: _Optional[bool] = ..., cables: _Optional[_Iterable[_Union[CableCheck, _Mapping]]] = ..., switches: _Optional[_Iterable[_Union[SwitchPorts, _Mapping]]] = ...) -> None: ...

class CableCheck(_message.Message):
    __slots__ = ("endpoints", "state", "leads_to")
    ENDPOINTS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    LEADS_TO_FIELD_NUMBER: _ClassVar[int]
    endpoints: _containers.RepeatedScalarFieldContainer[str]
    state: str
    leads_to: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, endpoints: _Optional[_Iterable[str]] = ..., state: _Optional[str] = ..., leads_to: _Optional[_Iterable[str]] = ...) -> None: ...

class SwitchPorts(_message.Message):
    __slots__ = ("name", "dpid", "connected", "ports")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DPID_FIELD_NUMBER: _ClassVar[int]
    CONNECTED_FIELD_NUMBER: _ClassVar[int]
    PORTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    dpid: int
    connected: bool
    ports: _containers.RepeatedCompositeFieldContainer[SwitchPort]
    def __init__(self, name: _Optional[str] = ..., dpid: _Optional[int] = ..., connected: _Optional[bool] = ..., ports: _Optional[_Iterable[_Union[SwitchPort, _Mapping]]] = ...) -> None: ...

class SwitchPort(_message.Message):
    __slots__ = ("name", "up", "speed_bps", "rate_bps", "neighbours")
    NAME_FIELD_NUMBER: _ClassVar[int]
    UP_FIELD_NUMBER: _ClassVar[int]
    SPEED_BPS_FIELD_NUMBER: _ClassVar[int]
    RATE_BPS_FIELD_NUMBER: _ClassVar[int]
    NEIGHBOURS_FIELD_NUMBER: _ClassVar[int]
    name: str
    up: bool
    speed_bps: float
    rate_bps: float
    neighbours: _containers.RepeatedCompositeFieldContainer[Neighbour]
    def __init__(self, name: _Optional[str] = ..., up: _Optional[bool] = ..., speed_bps: _Optional[float] = ..., rate_bps: _Optional[float] = ..., neighbours: _Optional[_Iterable[_Union[Neighbour, _Mapping]]] = ...) -> None: ...

class Neighbour(_message.Message):
    __slots__ = ("chassis", "node", "port", "is_switch", "dpid", "address", "own_address", "node_known", "port_known")
    CHASSIS_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    IS_SWITCH_FIELD_NUMBER: _ClassVar[int]
    DPID_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    OWN_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    NODE_KNOWN_FIELD_NUMBER: _ClassVar[int]
    PORT_KNOWN_FIELD_NUMBER: _ClassVar[int]
    chassis: str
    node: str
    port: str
    is_switch: bool
    dpid: int
    address: str
    own_address: bool
    node_known: bool
    port_known: bool
    def __init__(self, chassis: _Optional[str] = ..., node: _Optional[str] = ..., port: _Optional[str] = ..., is_switch: _Optional[bool] = ..., dpid: _Optional[int] = ..., address: _Optional[str] = ..., own_address: _Optional[bool] = ..., node_known: _Optional[bool] = ..., port_known: _Optional[bool] = ...) -> None: ...

class ListHostsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListHostsResponse(_message.Message):
    __slots__ = ("hosts",)
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    hosts: _containers.RepeatedCompositeFieldContainer[HostReport]
    def __init__(self, hosts: _Optional[_Iterable[_Union[HostReport, _Mapping]]] = ...) -> None: ...

class HostReport(_message.Message):
    __slots__ = ("name", "nics", "has_shim", "unix_seconds", "clock_ahead_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    NICS_FIELD_NUMBER: _ClassVar[int]
    HAS_SHIM_FIELD_NUMBER: _ClassVar[int]
    UNIX_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CLOCK_AHEAD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    nics: _containers.RepeatedCompositeFieldContainer[HostNic]
    has_shim: bool
    unix_seconds: float
    clock_ahead_seconds: float
    def __init__(self, name: _Optional[str] = ..., nics: _Optional[_Iterable[_Union[HostNic, _Mapping]]] = ..., has_shim: _Optional[bool] = ..., unix_seconds: _Optional[float] = ..., clock_ahead_seconds: _Optional[float] = ...) -> None: ...

class HostNic(_message.Message):
    __slots__ = ("name", "mac", "addresses", "speed_bps", "rdma_device", "why_not_steerable", "has_ipv4_gid")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MAC_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    SPEED_BPS_FIELD_NUMBER: _ClassVar[int]
    RDMA_DEVICE_FIELD_NUMBER: _ClassVar[int]
    WHY_NOT_STEERABLE_FIELD_NUMBER: _ClassVar[int]
    HAS_IPV4_GID_FIELD_NUMBER: _ClassVar[int]
    name: str
    mac: str
    addresses: _containers.RepeatedScalarFieldContainer[str]
    speed_bps: float
    rdma_device: str
    why_not_steerable: str
    has_ipv4_gid: bool
    def __init__(self, name: _Optional[str] = ..., mac: _Optional[str] = ..., addresses: _Optional[_Iterable[str]] = ..., speed_bps: _Optional[float] = ..., rdma_device: _Optional[str] = ..., why_not_steerable: _Optional[str] = ..., has_ipv4_gid: _Optional[bool] = ...) -> None: ...
