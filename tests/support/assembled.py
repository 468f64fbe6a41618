"""The daemon's state in the test's own process, with no API and no switches."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from isn_controller.controller import Controller, Settings
from isn_controller.southbound.openflow.driver import OpenFlowDriver, OpenFlowSettings
from isn_controller.state.assembly import DaemonState
from isn_controller.state.sqlite import MEMORY, SqliteStore


def make_controller(fabric):
    make_driver = partial(OpenFlowDriver, OpenFlowSettings())
    return Controller(fabric, Settings(), make_driver, ThreadPoolExecutor())


def assembled(fabric, source="", file=MEMORY):
    store = SqliteStore(str(file))
    return DaemonState(str(source), fabric, Settings(), store, make_controller, lambda: None)
