from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Protocol(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PROTOCOL_UNSPECIFIED: _ClassVar[Protocol]
    PROTOCOL_TCP: _ClassVar[Protocol]
    PROTOCOL_UDP: _ClassVar[Protocol]

class Mechanism(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    MECHANISM_UNSPECIFIED: _ClassVar[Mechanism]
    MECHANISM_ECMP: _ClassVar[Mechanism]
    MECHANISM_PIN: _ClassVar[Mechanism]
    MECHANISM_STEER: _ClassVar[Mechanism]

class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STATE_UNSPECIFIED: _ClassVar[State]
    STATE_PLANNED: _ClassVar[State]
    STATE_CONFIRMED: _ClassVar[State]
    STATE_FALLEN_BACK: _ClassVar[State]
PROTOCOL_UNSPECIFIED: Protocol
PROTOCOL_TCP: Protocol
PROTOCOL_UDP: Protocol
MECHANISM_UNSPECIFIED: Mechanism
MECHANISM_ECMP: Mechanism
MECHANISM_PIN: Mechanism
MECHANISM_STEER: Mechanism
STATE_UNSPECIFIED: State
STATE_PLANNED: State
STATE_CONFIRMED: State
STATE_FALLEN_BACK: State

class Intent(_message.Message):
    __slots__ = ("id", "job", "collective", "phase", "src", "dst", "protocol", "src_port", "dst_port", "size_bytes", "weight", "demand_bps", "ack_ratio", "can_pin", "can_pace", "immovable", "stripe_ports", "can_reconnect", "taken_ports", "nic_share", "discovered", "queue_pair")
    ID_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    COLLECTIVE_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    SRC_FIELD_NUMBER: _ClassVar[int]
    DST_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    SRC_PORT_FIELD_NUMBER: _ClassVar[int]
    DST_PORT_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    DEMAND_BPS_FIELD_NUMBER: _ClassVar[int]
    ACK_RATIO_FIELD_NUMBER: _ClassVar[int]
    CAN_PIN_FIELD_NUMBER: _ClassVar[int]
    CAN_PACE_FIELD_NUMBER: _ClassVar[int]
    IMMOVABLE_FIELD_NUMBER: _ClassVar[int]
    STRIPE_PORTS_FIELD_NUMBER: _ClassVar[int]
    CAN_RECONNECT_FIELD_NUMBER: _ClassVar[int]
    TAKEN_PORTS_FIELD_NUMBER: _ClassVar[int]
    NIC_SHARE_FIELD_NUMBER: _ClassVar[int]
    DISCOVERED_FIELD_NUMBER: _ClassVar[int]
    QUEUE_PAIR_FIELD_NUMBER: _ClassVar[int]
    id: str
    job: str
    collective: str
    phase: int
    src: str
    dst: str
    protocol: Protocol
    src_port: int
    dst_port: int
    size_bytes: float
    weight: float
    demand_bps: float
    ack_ratio: float
    can_pin: bool
    can_pace: bool
    immovable: bool
    stripe_ports: _containers.RepeatedScalarFieldContainer[int]
    can_reconnect: bool
    taken_ports: _containers.RepeatedScalarFieldContainer[int]
    nic_share: float
    discovered: bool
    queue_pair: QueuePair
    def __init__(self, id: _Optional[str] = ..., job: _Optional[str] = ..., collective: _Optional[str] = ..., phase: _Optional[int] = ..., src: _Optional[str] = ..., dst: _Optional[str] = ..., protocol: _Optional[_Union[Protocol, str]] = ..., src_port: _Optional[int] = ..., dst_port: _Optional[int] = ..., size_bytes: _Optional[float] = ..., weight: _Optional[float] = ..., demand_bps: _Optional[float] = ..., ack_ratio: _Optional[float] = ..., can_pin: _Optional[bool] = ..., can_pace: _Optional[bool] = ..., immovable: _Optional[bool] = ..., stripe_ports: _Optional[_Iterable[int]] = ..., can_reconnect: _Optional[bool] = ..., taken_ports: _Optional[_Iterable[int]] = ..., nic_share: _Optional[float] = ..., discovered: _Optional[bool] = ..., queue_pair: _Optional[_Union[QueuePair, _Mapping]] = ...) -> None: ...

class QueuePair(_message.Message):
    __slots__ = ("number", "peer_number", "turn", "why_not_steered")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PEER_NUMBER_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    WHY_NOT_STEERED_FIELD_NUMBER: _ClassVar[int]
    number: int
    peer_number: int
    turn: int
    why_not_steered: str
    def __init__(self, number: _Optional[int] = ..., peer_number: _Optional[int] = ..., turn: _Optional[int] = ..., why_not_steered: _Optional[str] = ...) -> None: ...

class Activity(_message.Message):
    __slots__ = ("id", "idle", "app_limited_bps")
    ID_FIELD_NUMBER: _ClassVar[int]
    IDLE_FIELD_NUMBER: _ClassVar[int]
    APP_LIMITED_BPS_FIELD_NUMBER: _ClassVar[int]
    id: str
    idle: bool
    app_limited_bps: float
    def __init__(self, id: _Optional[str] = ..., idle: _Optional[bool] = ..., app_limited_bps: _Optional[float] = ...) -> None: ...

class Assignment(_message.Message):
    __slots__ = ("id", "generation", "mechanism", "state", "reason", "stripes", "paced")
    ID_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    MECHANISM_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    STRIPES_FIELD_NUMBER: _ClassVar[int]
    PACED_FIELD_NUMBER: _ClassVar[int]
    id: str
    generation: int
    mechanism: Mechanism
    state: State
    reason: str
    stripes: _containers.RepeatedCompositeFieldContainer[Stripe]
    paced: bool
    def __init__(self, id: _Optional[str] = ..., generation: _Optional[int] = ..., mechanism: _Optional[_Union[Mechanism, str]] = ..., state: _Optional[_Union[State, str]] = ..., reason: _Optional[str] = ..., stripes: _Optional[_Iterable[_Union[Stripe, _Mapping]]] = ..., paced: _Optional[bool] = ...) -> None: ...

class Stripe(_message.Message):
    __slots__ = ("path", "src_port", "share", "rate_bps", "flow_label")
    PATH_FIELD_NUMBER: _ClassVar[int]
    SRC_PORT_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    RATE_BPS_FIELD_NUMBER: _ClassVar[int]
    FLOW_LABEL_FIELD_NUMBER: _ClassVar[int]
    path: _containers.RepeatedScalarFieldContainer[str]
    src_port: int
    share: float
    rate_bps: float
    flow_label: int
    def __init__(self, path: _Optional[_Iterable[str]] = ..., src_port: _Optional[int] = ..., share: _Optional[float] = ..., rate_bps: _Optional[float] = ..., flow_label: _Optional[int] = ...) -> None: ...
