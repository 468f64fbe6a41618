"""Reaching whichever of several controllers leads."""

from typing import Any

import grpc

from isn_common.tls import Credentials

#: gRPC would follow each small message with a ping to size its windows, at twice the CPU.
NO_PROBES = ("grpc.http2.bdp_probe", 0)


def split_addresses(text: str) -> list[str]:
    return text.replace(",", " ").split() or [text]


def open_channel(
    api: Any, address: str, tls: Credentials | None, has_others: bool, connect_ms: int = 20_000
) -> Any:
    """`api` is `grpc` or `grpc.aio`."""
    options = [
        ("grpc.initial_reconnect_backoff_ms", 200),
        ("grpc.max_reconnect_backoff_ms", 1000),
        # This is the time allowed for connecting. A frozen controller would use all of it.
        ("grpc.min_reconnect_backoff_ms", 2000 if has_others else connect_ms),
        ("grpc.max_receive_message_length", -1),
        ("grpc.enable_http_proxy", 0),
        NO_PROBES,
    ]
    if not tls:
        return api.insecure_channel(address, options)
    credentials = grpc.ssl_channel_credentials(tls.ca, tls.key, tls.cert)
    return api.secure_channel(address, credentials, options)


def cause_of(error: Any) -> str:
    """Return what a failed call says, without gRPC's own chatter."""
    details, code = error.details() or "", error.code()
    if "standby" in details or "is loading" in details or code is grpc.StatusCode.PERMISSION_DENIED:
        return details
    if "hostname verification" in details.lower() or "peer name" in details.lower():
        return "its certificate is not for this address"
    if "ssl" in details.lower() or "handshake" in details.lower():
        return "TLS failed; check that both sides use it, with the same ca.pem"
    if "socket closed" in details.lower() or "reset by peer" in details.lower():
        return "it hung up; it may want a certificate, or another one, from --tls or ISN_TLS"
    return details if code is grpc.StatusCode.RESOURCE_EXHAUSTED else str(code.name.lower())
