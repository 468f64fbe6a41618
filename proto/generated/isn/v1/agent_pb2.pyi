from isn.v1 import flow_pb2 as _flow_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SessionRequest(_message.Message):
    __slots__ = ("agent", "sequence", "snapshot", "withdrawn", "intents", "activity")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    WITHDRAWN_FIELD_NUMBER: _ClassVar[int]
    INTENTS_FIELD_NUMBER: _ClassVar[int]
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    agent: str
    sequence: int
    snapshot: bool
    withdrawn: _containers.RepeatedScalarFieldContainer[str]
    intents: _containers.RepeatedCompositeFieldContainer[_flow_pb2.Intent]
    activity: _containers.RepeatedCompositeFieldContainer[_flow_pb2.Activity]
    def __init__(self, agent: _Optional[str] = ..., sequence: _Optional[int] = ..., snapshot: _Optional[bool] = ..., withdrawn: _Optional[_Iterable[str]] = ..., intents: _Optional[_Iterable[_Union[_flow_pb2.Intent, _Mapping]]] = ..., activity: _Optional[_Iterable[_Union[_flow_pb2.Activity, _Mapping]]] = ...) -> None: ...

class SessionResponse(_message.Message):
    __slots__ = ("acknowledged", "lease_seconds", "assignments", "rejections")
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ASSIGNMENTS_FIELD_NUMBER: _ClassVar[int]
    REJECTIONS_FIELD_NUMBER: _ClassVar[int]
    acknowledged: int
    lease_seconds: float
    assignments: _containers.RepeatedCompositeFieldContainer[_flow_pb2.Assignment]
    rejections: _containers.RepeatedCompositeFieldContainer[Rejection]
    def __init__(self, acknowledged: _Optional[int] = ..., lease_seconds: _Optional[float] = ..., assignments: _Optional[_Iterable[_Union[_flow_pb2.Assignment, _Mapping]]] = ..., rejections: _Optional[_Iterable[_Union[Rejection, _Mapping]]] = ...) -> None: ...

class Rejection(_message.Message):
    __slots__ = ("id", "reason")
    ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    id: str
    reason: str
    def __init__(self, id: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...
