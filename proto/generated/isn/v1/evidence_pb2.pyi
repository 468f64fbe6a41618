from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Evidence(_message.Message):
    __slots__ = ("flows", "ranks", "nics", "queue_pairs", "last")
    FLOWS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    NICS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_PAIRS_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    flows: _containers.RepeatedCompositeFieldContainer[Usage]
    ranks: _containers.RepeatedCompositeFieldContainer[RankTime]
    nics: _containers.RepeatedCompositeFieldContainer[NicCounters]
    queue_pairs: _containers.RepeatedCompositeFieldContainer[QueuePairSample]
    last: bool
    def __init__(self, flows: _Optional[_Iterable[_Union[Usage, _Mapping]]] = ..., ranks: _Optional[_Iterable[_Union[RankTime, _Mapping]]] = ..., nics: _Optional[_Iterable[_Union[NicCounters, _Mapping]]] = ..., queue_pairs: _Optional[_Iterable[_Union[QueuePairSample, _Mapping]]] = ..., last: _Optional[bool] = ...) -> None: ...

class QueuePairSample(_message.Message):
    __slots__ = ("id", "path_mtu", "observed_seconds", "seconds_since_sample", "sent_pps", "received_pps", "send_psn", "receive_psn", "seconds_since_sent", "seconds_since_received", "rewinds", "seconds_since_failed", "ended", "sending_pauses", "receiving_pauses", "seconds_before_received")
    ID_FIELD_NUMBER: _ClassVar[int]
    PATH_MTU_FIELD_NUMBER: _ClassVar[int]
    OBSERVED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_SINCE_SAMPLE_FIELD_NUMBER: _ClassVar[int]
    SENT_PPS_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_PPS_FIELD_NUMBER: _ClassVar[int]
    SEND_PSN_FIELD_NUMBER: _ClassVar[int]
    RECEIVE_PSN_FIELD_NUMBER: _ClassVar[int]
    SECONDS_SINCE_SENT_FIELD_NUMBER: _ClassVar[int]
    SECONDS_SINCE_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    REWINDS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_SINCE_FAILED_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    SENDING_PAUSES_FIELD_NUMBER: _ClassVar[int]
    RECEIVING_PAUSES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_BEFORE_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    id: str
    path_mtu: int
    observed_seconds: float
    seconds_since_sample: float
    sent_pps: float
    received_pps: float
    send_psn: int
    receive_psn: int
    seconds_since_sent: float
    seconds_since_received: float
    rewinds: int
    seconds_since_failed: float
    ended: bool
    sending_pauses: int
    receiving_pauses: int
    seconds_before_received: float
    def __init__(self, id: _Optional[str] = ..., path_mtu: _Optional[int] = ..., observed_seconds: _Optional[float] = ..., seconds_since_sample: _Optional[float] = ..., sent_pps: _Optional[float] = ..., received_pps: _Optional[float] = ..., send_psn: _Optional[int] = ..., receive_psn: _Optional[int] = ..., seconds_since_sent: _Optional[float] = ..., seconds_since_received: _Optional[float] = ..., rewinds: _Optional[int] = ..., seconds_since_failed: _Optional[float] = ..., ended: _Optional[bool] = ..., sending_pauses: _Optional[int] = ..., receiving_pauses: _Optional[int] = ..., seconds_before_received: _Optional[float] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("id", "sent_bytes", "retransmitted_bytes", "observed_seconds", "busy_seconds", "bursts", "backlogged_seconds", "receiver_limited_seconds", "prompted_seconds", "clock", "spells")
    ID_FIELD_NUMBER: _ClassVar[int]
    SENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    RETRANSMITTED_BYTES_FIELD_NUMBER: _ClassVar[int]
    OBSERVED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BUSY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BURSTS_FIELD_NUMBER: _ClassVar[int]
    BACKLOGGED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RECEIVER_LIMITED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROMPTED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    SPELLS_FIELD_NUMBER: _ClassVar[int]
    id: str
    sent_bytes: int
    retransmitted_bytes: int
    observed_seconds: float
    busy_seconds: float
    bursts: int
    backlogged_seconds: float
    receiver_limited_seconds: float
    prompted_seconds: float
    clock: float
    spells: _containers.RepeatedCompositeFieldContainer[Spell]
    def __init__(self, id: _Optional[str] = ..., sent_bytes: _Optional[int] = ..., retransmitted_bytes: _Optional[int] = ..., observed_seconds: _Optional[float] = ..., busy_seconds: _Optional[float] = ..., bursts: _Optional[int] = ..., backlogged_seconds: _Optional[float] = ..., receiver_limited_seconds: _Optional[float] = ..., prompted_seconds: _Optional[float] = ..., clock: _Optional[float] = ..., spells: _Optional[_Iterable[_Union[Spell, _Mapping]]] = ...) -> None: ...

class Spell(_message.Message):
    __slots__ = ("start", "seconds", "sent_bytes")
    START_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    SENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    start: float
    seconds: float
    sent_bytes: int
    def __init__(self, start: _Optional[float] = ..., seconds: _Optional[float] = ..., sent_bytes: _Optional[int] = ...) -> None: ...

class RankTime(_message.Message):
    __slots__ = ("job", "rank", "observed_seconds", "communicating_seconds")
    JOB_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    OBSERVED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COMMUNICATING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    job: str
    rank: int
    observed_seconds: float
    communicating_seconds: float
    def __init__(self, job: _Optional[str] = ..., rank: _Optional[int] = ..., observed_seconds: _Optional[float] = ..., communicating_seconds: _Optional[float] = ...) -> None: ...

class NicCounters(_message.Message):
    __slots__ = ("ip", "pauses_received", "pauses_sent", "ecn_marked", "notifications_received", "notifications_sent")
    IP_FIELD_NUMBER: _ClassVar[int]
    PAUSES_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    PAUSES_SENT_FIELD_NUMBER: _ClassVar[int]
    ECN_MARKED_FIELD_NUMBER: _ClassVar[int]
    NOTIFICATIONS_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    NOTIFICATIONS_SENT_FIELD_NUMBER: _ClassVar[int]
    ip: str
    pauses_received: int
    pauses_sent: int
    ecn_marked: int
    notifications_received: int
    notifications_sent: int
    def __init__(self, ip: _Optional[str] = ..., pauses_received: _Optional[int] = ..., pauses_sent: _Optional[int] = ..., ecn_marked: _Optional[int] = ..., notifications_received: _Optional[int] = ..., notifications_sent: _Optional[int] = ...) -> None: ...
