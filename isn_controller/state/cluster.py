"""A connection to an etcd cluster, by its gRPC API.

aetcd supplies the messages and stubs. Its own client is not used, because that has no TLS, knows
only one member, and does not renew a token.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import grpc
from aetcd import rpc

from isn_common.tls import Credentials
from isn_controller.addresses import Address
from isn_controller.errors import InputError
from isn_controller.state.interface import StoreError

_USER, _PASSWORD = "ISN_ETCD_USER", "ISN_ETCD_PASSWORD"
_MEMBER = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+)(?::(\d{1,5}))?")
#: etcd checks a password with bcrypt, which is slow on purpose.
_LOGIN_SECONDS = 5.0
_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # Ends a connection that a partition has left dead. etcd allows a ping every 5 s.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.bdp_probe", 0),
]
#: etcd's words for a missing or outdated login. Their status codes differ between its releases.
_DENIALS = (
    "user name is empty",
    "invalid auth token",
    "revision of auth store is old",
    "revision in header is old",
    "permission denied",
    "authentication failed",
)
_FULL = (
    "it is full (NOSPACE). ISN frees an etcd that holds only its own keys, if it has the root "
    "role or needs no login; for any other, run `etcdctl compact REVISION`, "
    "`etcdctl defrag --cluster` and `etcdctl alarm disarm`"
)


class AccessError(StoreError):
    """etcd does not know this user, or does not let it do this."""


class CompactedError(StoreError):
    """etcd no longer has this revision."""


class Member:
    """gRPC connects at the first call, so only the member that is in use has a connection."""

    def __init__(self, address: Address, tls: Credentials | None) -> None:
        self.address = address
        if tls:
            credentials = grpc.ssl_channel_credentials(tls.ca, tls.key, tls.cert)
            self.channel = grpc.secure_channel(f"dns:///{address}", credentials, _OPTIONS)
        else:
            self.channel = grpc.insecure_channel(f"dns:///{address}", _OPTIONS)
        stubs = (rpc.KVStub, rpc.LeaseStub, rpc.WatchStub, rpc.AuthStub, rpc.MaintenanceStub)
        self.methods: dict[str, Any] = {}
        for stub in stubs:
            self.methods |= vars(stub(self.channel))


class Cluster:
    """Keys are relative to the URL's path. Any thread may call."""

    def __init__(self, url: str, tls: Credentials | None) -> None:
        members, _, path = url.partition("://")[2].partition("/")
        if "@" in members:
            raise InputError(f"others can read --state; give etcd's login in {_USER}, {_PASSWORD}")
        self._user = os.environ.get(_USER, "")
        self._password = os.environ.get(_PASSWORD, "")
        if bool(self._user) != bool(self._password):
            raise InputError(f"set both {_USER} and {_PASSWORD}, or neither")
        self.members = [Member(_address(text), tls) for text in members.split(",")]
        self.prefix = f"/{path.strip('/') or 'isn'}/"
        #: Set whenever etcd refuses a write for lack of space.
        self.found_full = False
        self._current = self.members[0]
        self._token = ""

    def key(self, name: str) -> bytes:
        return (self.prefix + name).encode(errors="surrogateescape")

    def name(self, entry: Any) -> str:
        return str(entry.key.decode(errors="surrogateescape")).removeprefix(self.prefix)

    def end_of(self, folder: str) -> bytes:
        """Return the first key after all those under a folder, whose key ends in a slash."""
        return self.key(folder)[:-1] + b"0"

    def put(self, name: str, value: bytes, lease: int = 0) -> Any:
        request = rpc.PutRequest(key=self.key(name), value=value, lease=lease)
        return rpc.RequestOp(request_put=request)

    def delete(self, name: str) -> Any:
        return rpc.RequestOp(request_delete_range=rpc.DeleteRangeRequest(key=self.key(name)))

    def get(self, name: str, timeout: float) -> Any:
        """Return a key's entry, or None."""
        reply = self.call("Range", rpc.RangeRequest(key=self.key(name)), timeout)
        return reply.kvs[0] if reply.kvs else None

    def transact(self, name: str, revision: int, operations: Sequence[Any], timeout: float) -> int:
        """Do these only if a key was last written at this revision, where 0 means never.

        Return the new revision, or 0 if nothing was done.
        """
        same = rpc.Compare(key=self.key(name), target="MOD", result="EQUAL", mod_revision=revision)
        reply = self.call("Txn", rpc.TxnRequest(compare=[same], success=operations), timeout)
        return int(reply.header.revision) if reply.succeeded else 0

    def wait_for_change(self, name: str, revision: int, timeout: float) -> bool:
        """Tell whether the key changes after this revision. Any failure only ends the wait."""
        watch = rpc.WatchCreateRequest(key=self.key(name), start_revision=revision + 1)
        requests = iter([rpc.WatchRequest(create_request=watch)])
        replies = self._current.methods["Watch"](requests, timeout, self._metadata())
        with suppress(grpc.RpcError):
            for reply in replies:
                if reply.events or reply.canceled:
                    replies.cancel()
                    return bool(reply.events)
        return False

    def call(self, method: str, request: Any, timeout: float) -> Any:
        """Try each member in turn, starting with the last that answered."""
        first = self.members.index(self._current)
        causes = []
        for member in self.members[first:] + self.members[:first]:
            try:
                reply = self.call_member(member, method, request, timeout)
            except (AccessError, CompactedError):
                raise
            except StoreError as error:
                causes.append(str(error))
                if _FULL in causes[-1]:
                    raise
            else:
                self._current = member
                return reply
        raise StoreError("; ".join(causes))

    def call_member(self, member: Member, method: str, request: Any, timeout: float) -> Any:
        with suppress(AccessError):
            return self._send(member, method, request, timeout)
        self._log_in(member)
        return self._send(member, method, request, timeout)

    def close(self) -> None:
        for member in self.members:
            member.channel.close()

    def _log_in(self, member: Member) -> None:
        if self._user:
            self._token = ""
            login = rpc.AuthenticateRequest(name=self._user, password=self._password)
            self._token = self._send(member, "Authenticate", login, _LOGIN_SECONDS).token

    def _metadata(self) -> list[tuple[str, str]]:
        # With this, a member that is cut off from the others fails a call at once.
        metadata = [("hasleader", "true")]
        if token := self._token:
            metadata.append(("token", token))
        return metadata

    def _send(self, member: Member, method: str, request: Any, timeout: float) -> Any:
        send = member.methods[method]
        try:
            if isinstance(send, grpc.StreamStreamMultiCallable):
                return next(send(iter([request]), timeout, self._metadata()))
            return send(request, timeout, self._metadata())
        except grpc.RpcError as error:
            raise self._failure(member, error.details() or error.code().name) from None
        except (StopIteration, ValueError):  # the latter is gRPC's for a closed channel
            raise self._failure(member, "the connection has closed") from None

    def _failure(self, member: Member, details: str) -> StoreError:
        place = f"etcd at {member.address}"
        if "database space exceeded" in details:
            self.found_full = True
            return StoreError(f"{place}: {_FULL}")
        if "has been compacted" in details:
            return CompactedError(f"{place}: {details}")
        if any(words in details for words in _DENIALS):
            return AccessError(
                f"{place}: {details}; name a user that may read and write {self.prefix}, in "
                f"{_USER} and {_PASSWORD} or as the common name of the --etcd-tls certificate"
            )
        cause = details.rpartition("last error: ")[2][:300]
        if re.search("handshake|ssl|tls|socket closed|reset by peer", details, re.IGNORECASE):
            cause += "; check that --etcd-tls matches what etcd expects"
        return StoreError(f"{place}: {cause}")


def _address(text: str) -> Address:
    found = _MEMBER.fullmatch(text.strip())
    if not found or int(found[2] or 0) > 65535:
        raise InputError("write --state like etcd://host1:2379,host2:2379/prefix")
    return Address(found[1].strip("[]"), int(found[2] or 2379))
