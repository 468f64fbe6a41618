"""Asking a running controller."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from isn.v1 import operator_pb2_grpc
from isn_controller.errors import UnavailableError

TIMEOUT_SECONDS = 10.0


@contextmanager
def operator(address: str) -> Iterator[operator_pb2_grpc.OperatorServiceStub]:
    options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(address, options) as channel:
        try:
            yield operator_pb2_grpc.OperatorServiceStub(channel)
        except grpc.RpcError as error:
            raise UnavailableError(
                f"no answer from a controller at {address} ({error.code().name.lower()}); start "
                "`isn controller`, or give its address with --controller or ISN_CONTROLLER"
            ) from None
