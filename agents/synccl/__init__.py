"""SynCCL: collectives across vendors' libraries, over connections that ISN plans."""

from synccl.arrays import BFLOAT16
from synccl.communicator import Communicator
from synccl.errors import CommunicationError
from synccl.islands.interface import Island, Members
from synccl.recorder import Recorder

__all__ = ["BFLOAT16", "CommunicationError", "Communicator", "Island", "Members", "Recorder"]
