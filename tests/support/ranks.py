"""SynCCL's ranks as threads, over real sockets on loopback."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

from synccl import CommunicationError, Communicator
from synccl.net import native
from tests.support.processes import free_port

#: The tests run as root.
MPI_ENVIRONMENT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
_joining = threading.local()


def settings(**variables):
    """Set SYNCCL_* variables for a while, with no agent."""
    named = {f"SYNCCL_{name.upper()}": str(value) for name, value in variables.items()}
    return mock.patch.dict(os.environ, named, ISN_AGENT=os.devnull)


def each(function, items):
    """Call a function on all items at once. A CommunicationError is a result."""

    def call(item):
        try:
            return function(item)
        except CommunicationError as error:
            return error

    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(call, items))


@contextmanager
def group(islands, timeout=20, **variables):
    """Give a communicator for each rank. `islands` has a letter a rank, or "-" for no island.

    Rank 1 is as if installed with no compiler, so that each test meets both pumps.
    """
    rendezvous = f"127.0.0.1:{free_port()}"

    def join(rank):
        island = "none" if islands[rank] == "-" else f"gloo:{islands[rank]}"
        _joining.rank = rank
        return Communicator(rank, len(islands), rendezvous, island=island, timeout=timeout)

    with settings(**variables):
        with mock.patch.object(native, "is_built", lambda: _joining.rank != 1):
            comms = each(join, range(len(islands)))
        assert all(isinstance(comm, Communicator) for comm in comms), comms
        try:
            yield comms
        finally:
            each(Communicator.close, comms)


def ranks(islands, program, **options):
    """Return each rank's result. `islands` may be a number of ranks. Each leaves when done."""

    def main(comm):
        with comm:
            return program(comm)

    with group("-" * islands if isinstance(islands, int) else islands, **options) as comms:
        return each(main, comms)
