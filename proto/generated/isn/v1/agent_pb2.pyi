from isn.v1 import evidence_pb2 as _evidence_pb2
from isn.v1 import flow_pb2 as _flow_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SessionRequest(_message.Message):
    __slots__ = ("agent", "sequence", "snapshot", "withdrawn", "intents", "activity", "addresses", "probe_results", "evidence")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    WITHDRAWN_FIELD_NUMBER: _ClassVar[int]
    INTENTS_FIELD_NUMBER: _ClassVar[int]
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    PROBE_RESULTS_FIELD_NUMBER: _ClassVar[int]
    EVIDENCE_FIELD_NUMBER: _ClassVar[int]
    agent: str
    sequence: int
    snapshot: bool
    withdrawn: _containers.RepeatedScalarFieldContainer[str]
    intents: _containers.RepeatedCompositeFieldContainer[_flow_pb2.Intent]
    activity: _containers.RepeatedCompositeFieldContainer[_flow_pb2.Activity]
    addresses: _containers.RepeatedScalarFieldContainer[str]
    probe_results: _containers.RepeatedCompositeFieldContainer[ProbeResult]
    evidence: _evidence_pb2.Evidence
    def __init__(self, agent: _Optional[str] = ..., sequence: _Optional[int] = ..., snapshot: _Optional[bool] = ..., withdrawn: _Optional[_Iterable[str]] = ..., intents: _Optional[_Iterable[_Union[_flow_pb2.Intent, _Mapping]]] = ..., activity: _Optional[_Iterable[_Union[_flow_pb2.Activity, _Mapping]]] = ..., addresses: _Optional[_Iterable[str]] = ..., probe_results: _Optional[_Iterable[_Union[ProbeResult, _Mapping]]] = ..., evidence: _Optional[_Union[_evidence_pb2.Evidence, _Mapping]] = ...) -> None: ...

class SessionResponse(_message.Message):
    __slots__ = ("acknowledged", "lease_seconds", "assignments", "rejections", "probes", "locations", "summoned")
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ASSIGNMENTS_FIELD_NUMBER: _ClassVar[int]
    REJECTIONS_FIELD_NUMBER: _ClassVar[int]
    PROBES_FIELD_NUMBER: _ClassVar[int]
    LOCATIONS_FIELD_NUMBER: _ClassVar[int]
    SUMMONED_FIELD_NUMBER: _ClassVar[int]
    acknowledged: int
    lease_seconds: float
    assignments: _containers.RepeatedCompositeFieldContainer[_flow_pb2.Assignment]
    rejections: _containers.RepeatedCompositeFieldContainer[Rejection]
    probes: _containers.RepeatedCompositeFieldContainer[Probe]
    locations: _containers.RepeatedCompositeFieldContainer[Location]
    summoned: bool
    def __init__(self, acknowledged: _Optional[int] = ..., lease_seconds: _Optional[float] = ..., assignments: _Optional[_Iterable[_Union[_flow_pb2.Assignment, _Mapping]]] = ..., rejections: _Optional[_Iterable[_Union[Rejection, _Mapping]]] = ..., probes: _Optional[_Iterable[_Union[Probe, _Mapping]]] = ..., locations: _Optional[_Iterable[_Union[Location, _Mapping]]] = ..., summoned: _Optional[bool] = ...) -> None: ...

class Location(_message.Message):
    __slots__ = ("ip", "rail", "place")
    IP_FIELD_NUMBER: _ClassVar[int]
    RAIL_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    ip: str
    rail: int
    place: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ip: _Optional[str] = ..., rail: _Optional[int] = ..., place: _Optional[_Iterable[int]] = ...) -> None: ...

class Probe(_message.Message):
    __slots__ = ("id", "src", "dst", "protocol", "src_port", "dst_port", "ttl")
    ID_FIELD_NUMBER: _ClassVar[int]
    SRC_FIELD_NUMBER: _ClassVar[int]
    DST_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    SRC_PORT_FIELD_NUMBER: _ClassVar[int]
    DST_PORT_FIELD_NUMBER: _ClassVar[int]
    TTL_FIELD_NUMBER: _ClassVar[int]
    id: int
    src: str
    dst: str
    protocol: _flow_pb2.Protocol
    src_port: int
    dst_port: int
    ttl: int
    def __init__(self, id: _Optional[int] = ..., src: _Optional[str] = ..., dst: _Optional[str] = ..., protocol: _Optional[_Union[_flow_pb2.Protocol, str]] = ..., src_port: _Optional[int] = ..., dst_port: _Optional[int] = ..., ttl: _Optional[int] = ...) -> None: ...

class ProbeResult(_message.Message):
    __slots__ = ("id", "router", "error", "port_taken")
    ID_FIELD_NUMBER: _ClassVar[int]
    ROUTER_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    PORT_TAKEN_FIELD_NUMBER: _ClassVar[int]
    id: int
    router: str
    error: str
    port_taken: bool
    def __init__(self, id: _Optional[int] = ..., router: _Optional[str] = ..., error: _Optional[str] = ..., port_taken: _Optional[bool] = ...) -> None: ...

class Rejection(_message.Message):
    __slots__ = ("id", "reason")
    ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    id: str
    reason: str
    def __init__(self, id: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...
