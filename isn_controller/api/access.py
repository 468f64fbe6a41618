"""Who is calling, what they may do, and how often."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import grpc

from isn_controller.errors import InputError, suggestion
from isn_controller.fabric.fabric import Fabric
from isn_controller.orders import DeniedError, NotFoundError
from isn_controller.seat import Seat, StandbyError
from isn_controller.store.interface import StoreError

CALLS_PER_SECOND, REQUESTS_PER_SECOND = 200, 1000
_BURST_SECONDS, _REMEMBERED_CALLERS = 2.0, 100_000


class LimitError(Exception):
    pass


_CODES = {
    NotFoundError: grpc.StatusCode.NOT_FOUND,
    InputError: grpc.StatusCode.INVALID_ARGUMENT,
    DeniedError: grpc.StatusCode.PERMISSION_DENIED,
    LimitError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    StandbyError: grpc.StatusCode.UNAVAILABLE,
    StoreError: grpc.StatusCode.ABORTED,
}


class Caller(NamedTuple):
    #: Its certificate's name; or, with no TLS, its connection's.
    name: str
    #: Empty for an operator, which everybody is with no TLS.
    host: str = ""

    def must_be_operator(self) -> None:
        if self.host:
            raise DeniedError(f"only an operator may do this, and the certificate is {self.name}'s")

    def why_not_from(self, nic: int, fabric: Fabric) -> str:
        if self.host in ("", fabric.nics[nic].node):
            return ""
        return f"the certificate is {self.name}'s, which may not speak for {fabric.nics[nic]}"


class Pace:
    """A rate of requests, with bursts."""

    def __init__(self, per_second: float) -> None:
        self._gap, self._used_until = 1 / per_second, 0.0

    def wait(self) -> float:
        """Count a request and return 0, or return how long it must wait."""
        now = time.monotonic()
        if (wait := self._used_until - now - _BURST_SECONDS) > 0:
            return wait
        self._used_until = max(self._used_until, now) + self._gap
        return 0.0


class Gate:
    def __init__(self, seat: Seat, tls: bool) -> None:
        self._seat, self._tls = seat, tls
        self._paces: dict[str, Pace] = {}

    @asynccontextmanager
    async def entered(self, context: Any) -> AsyncIterator[Caller]:
        """Admit a call, and turn its refusals into gRPC's."""
        try:
            caller = self._identify(context)
            if len(self._paces) > _REMEMBERED_CALLERS:
                self._paces.clear()
            if self._paces.setdefault(caller.name, Pace(CALLS_PER_SECOND)).wait():
                raise LimitError(f"a caller may make {CALLS_PER_SECOND} calls a second")
            yield caller
        except tuple(_CODES) as error:
            code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
            await context.abort(code, str(error)[:2000])

    def _identify(self, context: Any) -> Caller:
        if not self._tls:
            return Caller(context.peer())
        name = b"".join(context.auth_context().get("x509_common_name", ())).decode(errors="replace")
        role, _, host = name.partition(":")
        if role == "operator":
            return Caller(name)
        if role != "host":
            raise DeniedError(f"the certificate is for {name!r}, not host:NAME or operator:NAME")
        if host not in (hosts := self._seat.fabric.host_nics):
            raise DeniedError(f"the topology has no host {host!r}{suggestion(host, hosts)}")
        return Caller(name, host)
