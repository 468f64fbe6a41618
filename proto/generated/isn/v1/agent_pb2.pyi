from isn.v1 import cabling_pb2 as _cabling_pb2
from isn.v1 import evidence_pb2 as _evidence_pb2
from isn.v1 import flow_pb2 as _flow_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SessionRequest(_message.Message):
    __slots__ = ("agent", "sequence", "snapshot", "withdrawn", "intents", "activity", "addresses", "probe_results", "evidence", "port_requests", "traffic_classes", "host")
    class TrafficClassesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    AGENT_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    WITHDRAWN_FIELD_NUMBER: _ClassVar[int]
    INTENTS_FIELD_NUMBER: _ClassVar[int]
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    PROBE_RESULTS_FIELD_NUMBER: _ClassVar[int]
    EVIDENCE_FIELD_NUMBER: _ClassVar[int]
    PORT_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    TRAFFIC_CLASSES_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    agent: str
    sequence: int
    snapshot: bool
    withdrawn: _containers.RepeatedScalarFieldContainer[str]
    intents: _containers.RepeatedCompositeFieldContainer[_flow_pb2.Intent]
    activity: _containers.RepeatedCompositeFieldContainer[_flow_pb2.Activity]
    addresses: _containers.RepeatedScalarFieldContainer[str]
    probe_results: _containers.RepeatedCompositeFieldContainer[ProbeResult]
    evidence: _evidence_pb2.Evidence
    port_requests: _containers.RepeatedCompositeFieldContainer[PortRequest]
    traffic_classes: _containers.ScalarMap[str, int]
    host: _cabling_pb2.HostReport
    def __init__(self, agent: _Optional[str] = ..., sequence: _Optional[int] = ..., snapshot: _Optional[bool] = ..., withdrawn: _Optional[_Iterable[str]] = ..., intents: _Optional[_Iterable[_Union[_flow_pb2.Intent, _Mapping]]] = ..., activity: _Optional[_Iterable[_Union[_flow_pb2.Activity, _Mapping]]] = ..., addresses: _Optional[_Iterable[str]] = ..., probe_results: _Optional[_Iterable[_Union[ProbeResult, _Mapping]]] = ..., evidence: _Optional[_Union[_evidence_pb2.Evidence, _Mapping]] = ..., port_requests: _Optional[_Iterable[_Union[PortRequest, _Mapping]]] = ..., traffic_classes: _Optional[_Mapping[str, int]] = ..., host: _Optional[_Union[_cabling_pb2.HostReport, _Mapping]] = ...) -> None: ...

class SessionResponse(_message.Message):
    __slots__ = ("acknowledged", "lease_seconds", "assignments", "rejections", "probes", "locations", "summoned", "port_offers")
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ASSIGNMENTS_FIELD_NUMBER: _ClassVar[int]
    REJECTIONS_FIELD_NUMBER: _ClassVar[int]
    PROBES_FIELD_NUMBER: _ClassVar[int]
    LOCATIONS_FIELD_NUMBER: _ClassVar[int]
    SUMMONED_FIELD_NUMBER: _ClassVar[int]
    PORT_OFFERS_FIELD_NUMBER: _ClassVar[int]
    acknowledged: int
    lease_seconds: float
    assignments: _containers.RepeatedCompositeFieldContainer[_flow_pb2.Assignment]
    rejections: _containers.RepeatedCompositeFieldContainer[Rejection]
    probes: _containers.RepeatedCompositeFieldContainer[Probe]
    locations: _containers.RepeatedCompositeFieldContainer[Location]
    summoned: bool
    port_offers: _containers.RepeatedCompositeFieldContainer[PortOffer]
    def __init__(self, acknowledged: _Optional[int] = ..., lease_seconds: _Optional[float] = ..., assignments: _Optional[_Iterable[_Union[_flow_pb2.Assignment, _Mapping]]] = ..., rejections: _Optional[_Iterable[_Union[Rejection, _Mapping]]] = ..., probes: _Optional[_Iterable[_Union[Probe, _Mapping]]] = ..., locations: _Optional[_Iterable[_Union[Location, _Mapping]]] = ..., summoned: _Optional[bool] = ..., port_offers: _Optional[_Iterable[_Union[PortOffer, _Mapping]]] = ...) -> None: ...

class PortRequest(_message.Message):
    __slots__ = ("id", "job", "src", "dst", "count", "site", "ordinal", "number", "peer_number", "age_seconds")
    ID_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    SRC_FIELD_NUMBER: _ClassVar[int]
    DST_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    ORDINAL_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PEER_NUMBER_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    id: int
    job: str
    src: str
    dst: str
    count: int
    site: int
    ordinal: int
    number: int
    peer_number: int
    age_seconds: float
    def __init__(self, id: _Optional[int] = ..., job: _Optional[str] = ..., src: _Optional[str] = ..., dst: _Optional[str] = ..., count: _Optional[int] = ..., site: _Optional[int] = ..., ordinal: _Optional[int] = ..., number: _Optional[int] = ..., peer_number: _Optional[int] = ..., age_seconds: _Optional[float] = ...) -> None: ...

class PortOffer(_message.Message):
    __slots__ = ("request", "index", "src_port", "flow_label", "reason", "turn", "receives")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    SRC_PORT_FIELD_NUMBER: _ClassVar[int]
    FLOW_LABEL_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    RECEIVES_FIELD_NUMBER: _ClassVar[int]
    request: int
    index: int
    src_port: int
    flow_label: int
    reason: str
    turn: int
    receives: bool
    def __init__(self, request: _Optional[int] = ..., index: _Optional[int] = ..., src_port: _Optional[int] = ..., flow_label: _Optional[int] = ..., reason: _Optional[str] = ..., turn: _Optional[int] = ..., receives: _Optional[bool] = ...) -> None: ...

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
    __slots__ = ("id", "src", "dst", "protocol", "src_port", "dst_port", "ttl", "qp_number", "traffic_class")
    ID_FIELD_NUMBER: _ClassVar[int]
    SRC_FIELD_NUMBER: _ClassVar[int]
    DST_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    SRC_PORT_FIELD_NUMBER: _ClassVar[int]
    DST_PORT_FIELD_NUMBER: _ClassVar[int]
    TTL_FIELD_NUMBER: _ClassVar[int]
    QP_NUMBER_FIELD_NUMBER: _ClassVar[int]
    TRAFFIC_CLASS_FIELD_NUMBER: _ClassVar[int]
    id: int
    src: str
    dst: str
    protocol: _flow_pb2.Protocol
    src_port: int
    dst_port: int
    ttl: int
    qp_number: int
    traffic_class: int
    def __init__(self, id: _Optional[int] = ..., src: _Optional[str] = ..., dst: _Optional[str] = ..., protocol: _Optional[_Union[_flow_pb2.Protocol, str]] = ..., src_port: _Optional[int] = ..., dst_port: _Optional[int] = ..., ttl: _Optional[int] = ..., qp_number: _Optional[int] = ..., traffic_class: _Optional[int] = ...) -> None: ...

class ProbeResult(_message.Message):
    __slots__ = ("id", "router", "error", "port_taken", "router_port")
    ID_FIELD_NUMBER: _ClassVar[int]
    ROUTER_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    PORT_TAKEN_FIELD_NUMBER: _ClassVar[int]
    ROUTER_PORT_FIELD_NUMBER: _ClassVar[int]
    id: int
    router: str
    error: str
    port_taken: bool
    router_port: str
    def __init__(self, id: _Optional[int] = ..., router: _Optional[str] = ..., error: _Optional[str] = ..., port_taken: _Optional[bool] = ..., router_port: _Optional[str] = ...) -> None: ...

class Rejection(_message.Message):
    __slots__ = ("id", "reason")
    ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    id: str
    reason: str
    def __init__(self, id: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...
