"""Who is calling, what they may do, and how often."""

import asyncio
import os
import pwd
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, NamedTuple

import grpc

from isn_common.rate_limit import RateLimit
from isn_controller.addresses import Address
from isn_controller.api import peers
from isn_controller.errors import InputError, suggestion
from isn_controller.state.admin import DeniedError, NotFoundError
from isn_controller.state.interface import StoreError
from isn_controller.state.leadership import Leadership, StandbyError
from isn_controller.topology.fabric import Fabric

CALLS_PER_SECOND = 200
REQUESTS_PER_SECOND = 1000
_BURST_SECONDS = 2.0
_REMEMBERED_CALLERS = 100_000
#: A call waits so long for a controller that is loading, and is then told that it is.
_LOADING_SECONDS = 10.0

#: Every call of ISN's is an order, unless it is one of these or its name says that it only reads.
_OPEN_CALLS = {"AgentService/Session", "AcceptanceService/Attend", "OperatorService/Explain"}
_READING = ("Get", "List")
#: The orders that a host's certificate may give, for its own jobs.
_HOSTS_ORDERS = {"OperatorService/Submit", "OperatorService/Withdraw"}
_PACKAGE = "/isn.v1."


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
    #: Empty for an operator, and with no TLS.
    host: str = ""

    def must_be_operator(self) -> None:
        if self.host:
            raise DeniedError(f"only an operator may do this, and the certificate is {self.name}'s")

    def why_not_from(self, nic: int, fabric: Fabric) -> str:
        if self.host in ("", fabric.nics[nic].node):
            return ""
        return f"the certificate is {self.name}'s, which may not speak for {fabric.nics[nic]}"


def rate_limit(per_second: float) -> RateLimit:
    return RateLimit(per_second, per_second * _BURST_SECONDS)


class Gate(grpc.aio.ServerInterceptor):
    """As the server's interceptor, it guards every order, so that no method can forget to."""

    def __init__(self, leadership: Leadership, tls: bool) -> None:
        self._leadership, self._tls = leadership, tls
        self._limits: dict[str, RateLimit] = {}
        self._port = 0
        self._loopback_only = True

    def listens_at(self, address: Address) -> None:
        self._port = address.port
        self._loopback_only = peers.is_loopback(address.host)

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler = await continuation(handler_call_details)
        path = handler_call_details.method
        if not handler or not path.startswith(_PACKAGE):
            return handler
        call = path.removeprefix(_PACKAGE)
        if call == "OperatorService/ListFlows":  # it encodes its own answer, in turns
            return handler._replace(response_serializer=bytes)
        if call in _OPEN_CALLS or call.partition("/")[2].startswith(_READING):
            return handler
        takes = "stream" if handler.request_streaming else "unary"
        gives = "stream" if handler.response_streaming else "unary"
        kind = f"{takes}_{gives}"
        method = getattr(handler, kind)

        async def answer(request: Any, context: Any) -> Any:
            await self._admit_order(call, context)
            return await method(request, context)

        async def answers(request: Any, context: Any) -> AsyncIterator[Any]:
            await self._admit_order(call, context)
            async with aclosing(method(request, context)) as responses:
                async for response in responses:
                    yield response

        return handler._replace(**{kind: answers if handler.response_streaming else answer})

    @asynccontextmanager
    async def entered(
        self, context: Any, wait_seconds: float = _LOADING_SECONDS
    ) -> AsyncIterator[Caller]:
        """Admit a call, and turn its refusals into gRPC's."""
        try:
            caller = self._identify(context)
            if len(self._limits) > _REMEMBERED_CALLERS:
                self._limits.clear()
            limit = self._limits.setdefault(caller.name, rate_limit(CALLS_PER_SECOND))
            if not limit.take(time.monotonic()):
                raise LimitError(f"a caller may make {CALLS_PER_SECOND} calls a second")
            if not self._leadership.loaded.is_set():
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._leadership.loaded.wait(), wait_seconds)
            yield caller
        except tuple(_CODES) as error:
            code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
            await context.abort(code, str(error)[:2000])

    async def _admit_order(self, call: str, context: Any) -> None:
        try:
            if not self._tls:
                await self._check_user(context.peer())
            elif call not in _HOSTS_ORDERS:
                self._identify(context).must_be_operator()
        except DeniedError as error:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error)[:2000])

    async def _check_user(self, peer: str) -> None:
        source = peers.address_of(peer)
        # A local caller may send to loopback from any of the machine's addresses.
        if not self._loopback_only and not peers.is_loopback(source.host):
            return
        trusted = {0, os.geteuid()}
        try:
            users = await asyncio.to_thread(peers.users_at, source, self._port)
        except OSError as error:
            raise DeniedError(
                f"cannot tell which user gives this order ({error}); run the controller with --tls"
            ) from None
        if strangers := users - trusted:
            allowed = " and ".join(map(_user_name, sorted(trusted)))
            raise DeniedError(
                f"without TLS, this controller takes orders only from {allowed}, and you are "
                f"{_user_name(min(strangers))}; use sudo, or run the controller with --tls"
            )

    def _identify(self, context: Any) -> Caller:
        if not self._tls:
            return Caller(context.peer())
        name = b"".join(context.auth_context().get("x509_common_name", ())).decode(errors="replace")
        role, _, host = name.partition(":")
        if role == "operator":
            return Caller(name)
        if role != "host":
            raise DeniedError(f"the certificate is for {name!r}, not host:NAME or operator:NAME")
        if host not in (hosts := self._leadership.fabric.host_nics):
            raise DeniedError(f"the topology has no host {host!r}{suggestion(host, hosts)}")
        return Caller(name, host)


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"
