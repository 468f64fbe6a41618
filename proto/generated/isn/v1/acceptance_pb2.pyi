from isn.v1 import operator_pb2 as _operator_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Traffic(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TRAFFIC_UNSPECIFIED: _ClassVar[Traffic]
    TRAFFIC_DATAGRAMS: _ClassVar[Traffic]
    TRAFFIC_ECHO: _ClassVar[Traffic]
    TRAFFIC_BULK: _ClassVar[Traffic]
    TRAFFIC_RING: _ClassVar[Traffic]
    TRAFFIC_RDMA: _ClassVar[Traffic]

class Step(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STEP_UNSPECIFIED: _ClassVar[Step]
    STEP_LISTEN: _ClassVar[Step]
    STEP_SEND: _ClassVar[Step]
    STEP_COLLECT: _ClassVar[Step]
TRAFFIC_UNSPECIFIED: Traffic
TRAFFIC_DATAGRAMS: Traffic
TRAFFIC_ECHO: Traffic
TRAFFIC_BULK: Traffic
TRAFFIC_RING: Traffic
TRAFFIC_RDMA: Traffic
STEP_UNSPECIFIED: Step
STEP_LISTEN: Step
STEP_SEND: Step
STEP_COLLECT: Step

class ConductRequest(_message.Message):
    __slots__ = ("force", "round")
    FORCE_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    force: bool
    round: Round
    def __init__(self, force: _Optional[bool] = ..., round: _Optional[_Union[Round, _Mapping]] = ...) -> None: ...

class ConductResponse(_message.Message):
    __slots__ = ("topology", "topology_name", "machines", "measurements", "out_of_service", "miswired", "confirmed_cables")
    class MiswiredEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TOPOLOGY_FIELD_NUMBER: _ClassVar[int]
    TOPOLOGY_NAME_FIELD_NUMBER: _ClassVar[int]
    MACHINES_FIELD_NUMBER: _ClassVar[int]
    MEASUREMENTS_FIELD_NUMBER: _ClassVar[int]
    OUT_OF_SERVICE_FIELD_NUMBER: _ClassVar[int]
    MISWIRED_FIELD_NUMBER: _ClassVar[int]
    CONFIRMED_CABLES_FIELD_NUMBER: _ClassVar[int]
    topology: str
    topology_name: str
    machines: _containers.RepeatedCompositeFieldContainer[Machine]
    measurements: _containers.RepeatedCompositeFieldContainer[Measurement]
    out_of_service: _containers.RepeatedCompositeFieldContainer[_operator_pb2.Link]
    miswired: _containers.ScalarMap[str, str]
    confirmed_cables: int
    def __init__(self, topology: _Optional[str] = ..., topology_name: _Optional[str] = ..., machines: _Optional[_Iterable[_Union[Machine, _Mapping]]] = ..., measurements: _Optional[_Iterable[_Union[Measurement, _Mapping]]] = ..., out_of_service: _Optional[_Iterable[_Union[_operator_pb2.Link, _Mapping]]] = ..., miswired: _Optional[_Mapping[str, str]] = ..., confirmed_cables: _Optional[int] = ...) -> None: ...

class Machine(_message.Message):
    __slots__ = ("interfaces", "software", "frame_overhead")
    class SoftwareEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    INTERFACES_FIELD_NUMBER: _ClassVar[int]
    SOFTWARE_FIELD_NUMBER: _ClassVar[int]
    FRAME_OVERHEAD_FIELD_NUMBER: _ClassVar[int]
    interfaces: _containers.RepeatedCompositeFieldContainer[Interface]
    software: _containers.ScalarMap[str, str]
    frame_overhead: int
    def __init__(self, interfaces: _Optional[_Iterable[_Union[Interface, _Mapping]]] = ..., software: _Optional[_Mapping[str, str]] = ..., frame_overhead: _Optional[int] = ...) -> None: ...

class Interface(_message.Message):
    __slots__ = ("ip", "name", "mtu", "speed_bps", "driver", "firmware", "sending_bps", "rdma_device", "why_no_rdma")
    IP_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    MTU_FIELD_NUMBER: _ClassVar[int]
    SPEED_BPS_FIELD_NUMBER: _ClassVar[int]
    DRIVER_FIELD_NUMBER: _ClassVar[int]
    FIRMWARE_FIELD_NUMBER: _ClassVar[int]
    SENDING_BPS_FIELD_NUMBER: _ClassVar[int]
    RDMA_DEVICE_FIELD_NUMBER: _ClassVar[int]
    WHY_NO_RDMA_FIELD_NUMBER: _ClassVar[int]
    ip: str
    name: str
    mtu: int
    speed_bps: float
    driver: str
    firmware: str
    sending_bps: float
    rdma_device: str
    why_no_rdma: str
    def __init__(self, ip: _Optional[str] = ..., name: _Optional[str] = ..., mtu: _Optional[int] = ..., speed_bps: _Optional[float] = ..., driver: _Optional[str] = ..., firmware: _Optional[str] = ..., sending_bps: _Optional[float] = ..., rdma_device: _Optional[str] = ..., why_no_rdma: _Optional[str] = ...) -> None: ...

class Round(_message.Message):
    __slots__ = ("traffic", "seconds", "port", "packets", "sizes", "transfers", "probes_hops", "traffic_class")
    TRAFFIC_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    PACKETS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    PROBES_HOPS_FIELD_NUMBER: _ClassVar[int]
    TRAFFIC_CLASS_FIELD_NUMBER: _ClassVar[int]
    traffic: Traffic
    seconds: float
    port: int
    packets: int
    sizes: _containers.RepeatedScalarFieldContainer[int]
    transfers: _containers.RepeatedCompositeFieldContainer[Transfer]
    probes_hops: bool
    traffic_class: int
    def __init__(self, traffic: _Optional[_Union[Traffic, str]] = ..., seconds: _Optional[float] = ..., port: _Optional[int] = ..., packets: _Optional[int] = ..., sizes: _Optional[_Iterable[int]] = ..., transfers: _Optional[_Iterable[_Union[Transfer, _Mapping]]] = ..., probes_hops: _Optional[bool] = ..., traffic_class: _Optional[int] = ...) -> None: ...

class Transfer(_message.Message):
    __slots__ = ("path", "payload_bps", "rank", "ranks", "ring_bytes", "token", "src", "dst", "src_port", "flow_label", "ack_flow_label", "meeting_port", "path_bps", "traffic_class")
    PATH_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_BPS_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    RING_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    SRC_FIELD_NUMBER: _ClassVar[int]
    DST_FIELD_NUMBER: _ClassVar[int]
    SRC_PORT_FIELD_NUMBER: _ClassVar[int]
    FLOW_LABEL_FIELD_NUMBER: _ClassVar[int]
    ACK_FLOW_LABEL_FIELD_NUMBER: _ClassVar[int]
    MEETING_PORT_FIELD_NUMBER: _ClassVar[int]
    PATH_BPS_FIELD_NUMBER: _ClassVar[int]
    TRAFFIC_CLASS_FIELD_NUMBER: _ClassVar[int]
    path: _containers.RepeatedScalarFieldContainer[str]
    payload_bps: float
    rank: int
    ranks: int
    ring_bytes: float
    token: bytes
    src: str
    dst: str
    src_port: int
    flow_label: int
    ack_flow_label: int
    meeting_port: int
    path_bps: float
    traffic_class: int
    def __init__(self, path: _Optional[_Iterable[str]] = ..., payload_bps: _Optional[float] = ..., rank: _Optional[int] = ..., ranks: _Optional[int] = ..., ring_bytes: _Optional[float] = ..., token: _Optional[bytes] = ..., src: _Optional[str] = ..., dst: _Optional[str] = ..., src_port: _Optional[int] = ..., flow_label: _Optional[int] = ..., ack_flow_label: _Optional[int] = ..., meeting_port: _Optional[int] = ..., path_bps: _Optional[float] = ..., traffic_class: _Optional[int] = ...) -> None: ...

class Measurement(_message.Message):
    __slots__ = ("token", "unplaced", "error", "received", "largest", "round_trip_seconds", "payload_bps", "mss", "checked_bytes", "corrupt", "hops")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    UNPLACED_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    LARGEST_FIELD_NUMBER: _ClassVar[int]
    ROUND_TRIP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_BPS_FIELD_NUMBER: _ClassVar[int]
    MSS_FIELD_NUMBER: _ClassVar[int]
    CHECKED_BYTES_FIELD_NUMBER: _ClassVar[int]
    CORRUPT_FIELD_NUMBER: _ClassVar[int]
    HOPS_FIELD_NUMBER: _ClassVar[int]
    token: bytes
    unplaced: str
    error: str
    received: int
    largest: int
    round_trip_seconds: _containers.RepeatedScalarFieldContainer[float]
    payload_bps: float
    mss: int
    checked_bytes: int
    corrupt: bool
    hops: _containers.RepeatedCompositeFieldContainer[HopProbes]
    def __init__(self, token: _Optional[bytes] = ..., unplaced: _Optional[str] = ..., error: _Optional[str] = ..., received: _Optional[int] = ..., largest: _Optional[int] = ..., round_trip_seconds: _Optional[_Iterable[float]] = ..., payload_bps: _Optional[float] = ..., mss: _Optional[int] = ..., checked_bytes: _Optional[int] = ..., corrupt: _Optional[bool] = ..., hops: _Optional[_Iterable[_Union[HopProbes, _Mapping]]] = ...) -> None: ...

class HopProbes(_message.Message):
    __slots__ = ("port", "sent", "lost", "queued_seconds")
    PORT_FIELD_NUMBER: _ClassVar[int]
    SENT_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    QUEUED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    port: str
    sent: int
    lost: int
    queued_seconds: float
    def __init__(self, port: _Optional[str] = ..., sent: _Optional[int] = ..., lost: _Optional[int] = ..., queued_seconds: _Optional[float] = ...) -> None: ...

class AttendRequest(_message.Message):
    __slots__ = ("machine", "error", "measurements")
    MACHINE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    MEASUREMENTS_FIELD_NUMBER: _ClassVar[int]
    machine: Machine
    error: str
    measurements: _containers.RepeatedCompositeFieldContainer[Measurement]
    def __init__(self, machine: _Optional[_Union[Machine, _Mapping]] = ..., error: _Optional[str] = ..., measurements: _Optional[_Iterable[_Union[Measurement, _Mapping]]] = ...) -> None: ...

class AttendResponse(_message.Message):
    __slots__ = ("step", "round")
    STEP_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    step: Step
    round: Round
    def __init__(self, step: _Optional[_Union[Step, str]] = ..., round: _Optional[_Union[Round, _Mapping]] = ...) -> None: ...
