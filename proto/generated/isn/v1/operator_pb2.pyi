from isn.v1 import cabling_pb2 as _cabling_pb2
from isn.v1 import diagnosis_pb2 as _diagnosis_pb2
from isn.v1 import evidence_pb2 as _evidence_pb2
from isn.v1 import flow_pb2 as _flow_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ListAgentsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListAgentsResponse(_message.Message):
    __slots__ = ("agents",)
    AGENTS_FIELD_NUMBER: _ClassVar[int]
    agents: _containers.RepeatedCompositeFieldContainer[Agent]
    def __init__(self, agents: _Optional[_Iterable[_Union[Agent, _Mapping]]] = ...) -> None: ...

class Agent(_message.Message):
    __slots__ = ("name", "flows")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FLOWS_FIELD_NUMBER: _ClassVar[int]
    name: str
    flows: int
    def __init__(self, name: _Optional[str] = ..., flows: _Optional[int] = ...) -> None: ...

class ListFlowsRequest(_message.Message):
    __slots__ = ("jobs", "hosts", "through", "states", "mechanisms", "only_busy", "with_spells")
    JOBS_FIELD_NUMBER: _ClassVar[int]
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    THROUGH_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    MECHANISMS_FIELD_NUMBER: _ClassVar[int]
    ONLY_BUSY_FIELD_NUMBER: _ClassVar[int]
    WITH_SPELLS_FIELD_NUMBER: _ClassVar[int]
    jobs: _containers.RepeatedScalarFieldContainer[str]
    hosts: _containers.RepeatedScalarFieldContainer[str]
    through: _containers.RepeatedScalarFieldContainer[str]
    states: _containers.RepeatedScalarFieldContainer[_flow_pb2.State]
    mechanisms: _containers.RepeatedScalarFieldContainer[_flow_pb2.Mechanism]
    only_busy: bool
    with_spells: bool
    def __init__(self, jobs: _Optional[_Iterable[str]] = ..., hosts: _Optional[_Iterable[str]] = ..., through: _Optional[_Iterable[str]] = ..., states: _Optional[_Iterable[_Union[_flow_pb2.State, str]]] = ..., mechanisms: _Optional[_Iterable[_Union[_flow_pb2.Mechanism, str]]] = ..., only_busy: _Optional[bool] = ..., with_spells: _Optional[bool] = ...) -> None: ...

class ListFlowsResponse(_message.Message):
    __slots__ = ("flows",)
    FLOWS_FIELD_NUMBER: _ClassVar[int]
    flows: _containers.RepeatedCompositeFieldContainer[Flow]
    def __init__(self, flows: _Optional[_Iterable[_Union[Flow, _Mapping]]] = ...) -> None: ...

class Flow(_message.Message):
    __slots__ = ("agent", "intent", "activity", "assignment", "usage", "sent_bps", "sample")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    INTENT_FIELD_NUMBER: _ClassVar[int]
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    SENT_BPS_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    agent: str
    intent: _flow_pb2.Intent
    activity: _flow_pb2.Activity
    assignment: _flow_pb2.Assignment
    usage: _evidence_pb2.Usage
    sent_bps: float
    sample: _evidence_pb2.QueuePairSample
    def __init__(self, agent: _Optional[str] = ..., intent: _Optional[_Union[_flow_pb2.Intent, _Mapping]] = ..., activity: _Optional[_Union[_flow_pb2.Activity, _Mapping]] = ..., assignment: _Optional[_Union[_flow_pb2.Assignment, _Mapping]] = ..., usage: _Optional[_Union[_evidence_pb2.Usage, _Mapping]] = ..., sent_bps: _Optional[float] = ..., sample: _Optional[_Union[_evidence_pb2.QueuePairSample, _Mapping]] = ...) -> None: ...

class ListSwitchesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListSwitchesResponse(_message.Message):
    __slots__ = ("switches", "probes")
    SWITCHES_FIELD_NUMBER: _ClassVar[int]
    PROBES_FIELD_NUMBER: _ClassVar[int]
    switches: _containers.RepeatedCompositeFieldContainer[Switch]
    probes: int
    def __init__(self, switches: _Optional[_Iterable[_Union[Switch, _Mapping]]] = ..., probes: _Optional[int] = ...) -> None: ...

class Switch(_message.Message):
    __slots__ = ("name", "dpid", "connected", "forwarding", "pins", "left_alone", "rules", "groups", "foreign_rules")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DPID_FIELD_NUMBER: _ClassVar[int]
    CONNECTED_FIELD_NUMBER: _ClassVar[int]
    FORWARDING_FIELD_NUMBER: _ClassVar[int]
    PINS_FIELD_NUMBER: _ClassVar[int]
    LEFT_ALONE_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    FOREIGN_RULES_FIELD_NUMBER: _ClassVar[int]
    name: str
    dpid: int
    connected: bool
    forwarding: bool
    pins: int
    left_alone: str
    rules: int
    groups: int
    foreign_rules: int
    def __init__(self, name: _Optional[str] = ..., dpid: _Optional[int] = ..., connected: _Optional[bool] = ..., forwarding: _Optional[bool] = ..., pins: _Optional[int] = ..., left_alone: _Optional[str] = ..., rules: _Optional[int] = ..., groups: _Optional[int] = ..., foreign_rules: _Optional[int] = ...) -> None: ...

class ListNicsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListNicsResponse(_message.Message):
    __slots__ = ("topology", "nics")
    TOPOLOGY_FIELD_NUMBER: _ClassVar[int]
    NICS_FIELD_NUMBER: _ClassVar[int]
    topology: str
    nics: _containers.RepeatedCompositeFieldContainer[Nic]
    def __init__(self, topology: _Optional[str] = ..., nics: _Optional[_Iterable[_Union[Nic, _Mapping]]] = ...) -> None: ...

class Nic(_message.Message):
    __slots__ = ("host", "name", "ip", "rdma", "role", "host_gpus")
    HOST_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    IP_FIELD_NUMBER: _ClassVar[int]
    RDMA_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    HOST_GPUS_FIELD_NUMBER: _ClassVar[int]
    host: str
    name: str
    ip: str
    rdma: str
    role: str
    host_gpus: int
    def __init__(self, host: _Optional[str] = ..., name: _Optional[str] = ..., ip: _Optional[str] = ..., rdma: _Optional[str] = ..., role: _Optional[str] = ..., host_gpus: _Optional[int] = ...) -> None: ...

class ListLinksRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListLinksResponse(_message.Message):
    __slots__ = ("links", "drained", "all_disabled", "disabled_jobs", "notes")
    LINKS_FIELD_NUMBER: _ClassVar[int]
    DRAINED_FIELD_NUMBER: _ClassVar[int]
    ALL_DISABLED_FIELD_NUMBER: _ClassVar[int]
    DISABLED_JOBS_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    links: _containers.RepeatedCompositeFieldContainer[Link]
    drained: _containers.RepeatedScalarFieldContainer[str]
    all_disabled: bool
    disabled_jobs: _containers.RepeatedScalarFieldContainer[str]
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, links: _Optional[_Iterable[_Union[Link, _Mapping]]] = ..., drained: _Optional[_Iterable[str]] = ..., all_disabled: _Optional[bool] = ..., disabled_jobs: _Optional[_Iterable[str]] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...

class Link(_message.Message):
    __slots__ = ("endpoints", "state", "rate_bps", "measured_bps", "unmanaged_bps", "errors_per_second", "discards_per_second")
    ENDPOINTS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    RATE_BPS_FIELD_NUMBER: _ClassVar[int]
    MEASURED_BPS_FIELD_NUMBER: _ClassVar[int]
    UNMANAGED_BPS_FIELD_NUMBER: _ClassVar[int]
    ERRORS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    DISCARDS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    endpoints: _containers.RepeatedScalarFieldContainer[str]
    state: str
    rate_bps: float
    measured_bps: _containers.RepeatedScalarFieldContainer[float]
    unmanaged_bps: _containers.RepeatedScalarFieldContainer[float]
    errors_per_second: _containers.RepeatedScalarFieldContainer[float]
    discards_per_second: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, endpoints: _Optional[_Iterable[str]] = ..., state: _Optional[str] = ..., rate_bps: _Optional[float] = ..., measured_bps: _Optional[_Iterable[float]] = ..., unmanaged_bps: _Optional[_Iterable[float]] = ..., errors_per_second: _Optional[_Iterable[float]] = ..., discards_per_second: _Optional[_Iterable[float]] = ...) -> None: ...

class SubmitRequest(_message.Message):
    __slots__ = ("intents",)
    INTENTS_FIELD_NUMBER: _ClassVar[int]
    intents: _containers.RepeatedCompositeFieldContainer[_flow_pb2.Intent]
    def __init__(self, intents: _Optional[_Iterable[_Union[_flow_pb2.Intent, _Mapping]]] = ...) -> None: ...

class SubmitResponse(_message.Message):
    __slots__ = ("replaced",)
    class ReplacedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    REPLACED_FIELD_NUMBER: _ClassVar[int]
    replaced: _containers.ScalarMap[str, int]
    def __init__(self, replaced: _Optional[_Mapping[str, int]] = ...) -> None: ...

class WithdrawRequest(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: str
    def __init__(self, job: _Optional[str] = ...) -> None: ...

class WithdrawResponse(_message.Message):
    __slots__ = ("flows",)
    FLOWS_FIELD_NUMBER: _ClassVar[int]
    flows: int
    def __init__(self, flows: _Optional[int] = ...) -> None: ...

class DrainRequest(_message.Message):
    __slots__ = ("target",)
    TARGET_FIELD_NUMBER: _ClassVar[int]
    target: str
    def __init__(self, target: _Optional[str] = ...) -> None: ...

class DrainResponse(_message.Message):
    __slots__ = ("target", "note")
    TARGET_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    target: str
    note: str
    def __init__(self, target: _Optional[str] = ..., note: _Optional[str] = ...) -> None: ...

class UndrainRequest(_message.Message):
    __slots__ = ("target",)
    TARGET_FIELD_NUMBER: _ClassVar[int]
    target: str
    def __init__(self, target: _Optional[str] = ...) -> None: ...

class UndrainResponse(_message.Message):
    __slots__ = ("target",)
    TARGET_FIELD_NUMBER: _ClassVar[int]
    target: str
    def __init__(self, target: _Optional[str] = ...) -> None: ...

class DisableRequest(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: str
    def __init__(self, job: _Optional[str] = ...) -> None: ...

class DisableResponse(_message.Message):
    __slots__ = ("flows",)
    FLOWS_FIELD_NUMBER: _ClassVar[int]
    flows: int
    def __init__(self, flows: _Optional[int] = ...) -> None: ...

class EnableRequest(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: str
    def __init__(self, job: _Optional[str] = ...) -> None: ...

class EnableResponse(_message.Message):
    __slots__ = ("flows",)
    FLOWS_FIELD_NUMBER: _ClassVar[int]
    flows: int
    def __init__(self, flows: _Optional[int] = ...) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ("switches", "force")
    SWITCHES_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    switches: _containers.RepeatedScalarFieldContainer[str]
    force: bool
    def __init__(self, switches: _Optional[_Iterable[str]] = ..., force: _Optional[bool] = ...) -> None: ...

class ReleaseResponse(_message.Message):
    __slots__ = ("switches",)
    SWITCHES_FIELD_NUMBER: _ClassVar[int]
    switches: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, switches: _Optional[_Iterable[str]] = ...) -> None: ...

class ReclaimRequest(_message.Message):
    __slots__ = ("switches",)
    SWITCHES_FIELD_NUMBER: _ClassVar[int]
    switches: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, switches: _Optional[_Iterable[str]] = ...) -> None: ...

class ReclaimResponse(_message.Message):
    __slots__ = ("switches",)
    SWITCHES_FIELD_NUMBER: _ClassVar[int]
    switches: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, switches: _Optional[_Iterable[str]] = ...) -> None: ...

class ReloadRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReloadResponse(_message.Message):
    __slots__ = ("topology", "notes")
    TOPOLOGY_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    topology: str
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, topology: _Optional[str] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...
