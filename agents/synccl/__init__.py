"""SynCCL: collectives on NumPy arrays, over connections that ISN plans."""

from synccl.communicator import Communicator
from synccl.errors import CommunicationError

__all__ = ["CommunicationError", "Communicator"]
