"""SynCCL: collectives across vendors' libraries, over connections that ISN plans."""

import os
from importlib.util import find_spec

import synccl_autoload
from synccl.arrays import BFLOAT16
from synccl.communicator import Communicator
from synccl.errors import CommunicationError
from synccl.islands.interface import Island, Members
from synccl.recorder import Recorder

__all__ = ["BFLOAT16", "CommunicationError", "Communicator", "Island", "Members", "Recorder"]

if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1" and find_spec("torch"):
    synccl_autoload.register()  # PyTorch has been told not to
