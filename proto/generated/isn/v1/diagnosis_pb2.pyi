from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GetStatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetStatusResponse(_message.Message):
    __slots__ = ("role", "topology", "switches", "programmed_switches", "forwarding_switches", "links", "links_in_service", "fullest_link", "fullest_link_share", "hosts", "hosts_with_agents", "agents", "jobs", "attention", "links_unknown", "switches_left_alone", "foreign_rules", "read_routers", "answering_routers")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    TOPOLOGY_FIELD_NUMBER: _ClassVar[int]
    SWITCHES_FIELD_NUMBER: _ClassVar[int]
    PROGRAMMED_SWITCHES_FIELD_NUMBER: _ClassVar[int]
    FORWARDING_SWITCHES_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    LINKS_IN_SERVICE_FIELD_NUMBER: _ClassVar[int]
    FULLEST_LINK_FIELD_NUMBER: _ClassVar[int]
    FULLEST_LINK_SHARE_FIELD_NUMBER: _ClassVar[int]
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    HOSTS_WITH_AGENTS_FIELD_NUMBER: _ClassVar[int]
    AGENTS_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_FIELD_NUMBER: _ClassVar[int]
    LINKS_UNKNOWN_FIELD_NUMBER: _ClassVar[int]
    SWITCHES_LEFT_ALONE_FIELD_NUMBER: _ClassVar[int]
    FOREIGN_RULES_FIELD_NUMBER: _ClassVar[int]
    READ_ROUTERS_FIELD_NUMBER: _ClassVar[int]
    ANSWERING_ROUTERS_FIELD_NUMBER: _ClassVar[int]
    role: str
    topology: str
    switches: int
    programmed_switches: int
    forwarding_switches: int
    links: int
    links_in_service: int
    fullest_link: str
    fullest_link_share: float
    hosts: int
    hosts_with_agents: int
    agents: int
    jobs: _containers.RepeatedCompositeFieldContainer[JobSummary]
    attention: _containers.RepeatedCompositeFieldContainer[Concern]
    links_unknown: int
    switches_left_alone: int
    foreign_rules: int
    read_routers: int
    answering_routers: int
    def __init__(self, role: _Optional[str] = ..., topology: _Optional[str] = ..., switches: _Optional[int] = ..., programmed_switches: _Optional[int] = ..., forwarding_switches: _Optional[int] = ..., links: _Optional[int] = ..., links_in_service: _Optional[int] = ..., fullest_link: _Optional[str] = ..., fullest_link_share: _Optional[float] = ..., hosts: _Optional[int] = ..., hosts_with_agents: _Optional[int] = ..., agents: _Optional[int] = ..., jobs: _Optional[_Iterable[_Union[JobSummary, _Mapping]]] = ..., attention: _Optional[_Iterable[_Union[Concern, _Mapping]]] = ..., links_unknown: _Optional[int] = ..., switches_left_alone: _Optional[int] = ..., foreign_rules: _Optional[int] = ..., read_routers: _Optional[int] = ..., answering_routers: _Optional[int] = ...) -> None: ...

class JobSummary(_message.Message):
    __slots__ = ("name", "hosts", "flows", "busy", "paced", "confirmed", "planned", "fallen_back")
    NAME_FIELD_NUMBER: _ClassVar[int]
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    FLOWS_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    PACED_FIELD_NUMBER: _ClassVar[int]
    CONFIRMED_FIELD_NUMBER: _ClassVar[int]
    PLANNED_FIELD_NUMBER: _ClassVar[int]
    FALLEN_BACK_FIELD_NUMBER: _ClassVar[int]
    name: str
    hosts: int
    flows: int
    busy: int
    paced: int
    confirmed: int
    planned: int
    fallen_back: int
    def __init__(self, name: _Optional[str] = ..., hosts: _Optional[int] = ..., flows: _Optional[int] = ..., busy: _Optional[int] = ..., paced: _Optional[int] = ..., confirmed: _Optional[int] = ..., planned: _Optional[int] = ..., fallen_back: _Optional[int] = ...) -> None: ...

class Concern(_message.Message):
    __slots__ = ("kind", "subject", "text", "links")
    KIND_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    kind: str
    subject: str
    text: str
    links: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, kind: _Optional[str] = ..., subject: _Optional[str] = ..., text: _Optional[str] = ..., links: _Optional[_Iterable[str]] = ...) -> None: ...

class ExplainRequest(_message.Message):
    __slots__ = ("job", "seconds")
    JOB_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    job: str
    seconds: float
    def __init__(self, job: _Optional[str] = ..., seconds: _Optional[float] = ...) -> None: ...

class ExplainResponse(_message.Message):
    __slots__ = ("job", "verdict", "summary", "causes", "notes", "unseen", "seconds", "flows", "measured_flows", "sent_bps", "sent_pps", "probes")
    JOB_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    CAUSES_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    UNSEEN_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    FLOWS_FIELD_NUMBER: _ClassVar[int]
    MEASURED_FLOWS_FIELD_NUMBER: _ClassVar[int]
    SENT_BPS_FIELD_NUMBER: _ClassVar[int]
    SENT_PPS_FIELD_NUMBER: _ClassVar[int]
    PROBES_FIELD_NUMBER: _ClassVar[int]
    job: str
    verdict: str
    summary: str
    causes: _containers.RepeatedCompositeFieldContainer[Finding]
    notes: _containers.RepeatedCompositeFieldContainer[Finding]
    unseen: _containers.RepeatedScalarFieldContainer[str]
    seconds: float
    flows: int
    measured_flows: int
    sent_bps: float
    sent_pps: float
    probes: int
    def __init__(self, job: _Optional[str] = ..., verdict: _Optional[str] = ..., summary: _Optional[str] = ..., causes: _Optional[_Iterable[_Union[Finding, _Mapping]]] = ..., notes: _Optional[_Iterable[_Union[Finding, _Mapping]]] = ..., unseen: _Optional[_Iterable[str]] = ..., seconds: _Optional[float] = ..., flows: _Optional[int] = ..., measured_flows: _Optional[int] = ..., sent_bps: _Optional[float] = ..., sent_pps: _Optional[float] = ..., probes: _Optional[int] = ...) -> None: ...

class Finding(_message.Message):
    __slots__ = ("kind", "text", "advice", "cost", "links", "hosts", "ranks", "jobs", "unmanaged_bps", "queue_pairs")
    KIND_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    ADVICE_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    UNMANAGED_BPS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_PAIRS_FIELD_NUMBER: _ClassVar[int]
    kind: str
    text: str
    advice: str
    cost: float
    links: _containers.RepeatedScalarFieldContainer[str]
    hosts: _containers.RepeatedScalarFieldContainer[str]
    ranks: _containers.RepeatedScalarFieldContainer[int]
    jobs: _containers.RepeatedScalarFieldContainer[str]
    unmanaged_bps: float
    queue_pairs: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, kind: _Optional[str] = ..., text: _Optional[str] = ..., advice: _Optional[str] = ..., cost: _Optional[float] = ..., links: _Optional[_Iterable[str]] = ..., hosts: _Optional[_Iterable[str]] = ..., ranks: _Optional[_Iterable[int]] = ..., jobs: _Optional[_Iterable[str]] = ..., unmanaged_bps: _Optional[float] = ..., queue_pairs: _Optional[_Iterable[str]] = ...) -> None: ...

class ListChecksRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListChecksResponse(_message.Message):
    __slots__ = ("checks", "unix_seconds")
    CHECKS_FIELD_NUMBER: _ClassVar[int]
    UNIX_SECONDS_FIELD_NUMBER: _ClassVar[int]
    checks: _containers.RepeatedCompositeFieldContainer[Check]
    unix_seconds: float
    def __init__(self, checks: _Optional[_Iterable[_Union[Check, _Mapping]]] = ..., unix_seconds: _Optional[float] = ...) -> None: ...

class Check(_message.Message):
    __slots__ = ("name", "result", "text", "next_step")
    NAME_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    NEXT_STEP_FIELD_NUMBER: _ClassVar[int]
    name: str
    result: str
    text: str
    next_step: str
    def __init__(self, name: _Optional[str] = ..., result: _Optional[str] = ..., text: _Optional[str] = ..., next_step: _Optional[str] = ...) -> None: ...
