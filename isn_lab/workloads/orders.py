"""A rank's line to the lab that started it."""

import os
from multiprocessing.connection import Client
from typing import Any


class Orders:
    def __init__(self) -> None:
        path, _, number = os.environ["ISN_LAB_ORDERS"].rpartition(":")
        self._line = Client(path)
        self.report(int(number))

    def next(self) -> Any:
        """Wait for an order. There is None once the lab is done with this rank."""
        try:
            return self._line.recv()
        except EOFError:
            return None

    def report(self, message: object) -> None:
        self._line.send(message)
