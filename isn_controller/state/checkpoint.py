"""Storing what the controller has worked out: the pages that have changed, a few at a time.

Hosts are told of a path once it is stored, but wait half a second at most, and not at all while the
store is failing. Repairs never wait, and hosts may hear of a large change before it is stored.
"""

import time
from collections.abc import Mapping
from functools import partial

import numpy as np

from isn_controller.controller import Changes, Controller
from isn_controller.flows.pages import PAGE_ROWS, Pages, unsaved_pages
from isn_controller.state import records
from isn_controller.state.records import Records
from isn_controller.state.write_behind import WriteBehindStore
from isn_controller.steering.hashes import StoredFit
from isn_controller.topology.fabric import Fabric

PAGES_AT_A_TIME = 64
#: Fewer when nobody waits for them, since a write that is awaited may have to follow.
_UNAWAITED_PAGES = 16
_FITS_AT_A_TIME = 32
_FINISHING_SECONDS = 5.0


def of_pages(pages: Pages, fabric: Fabric) -> Records:
    """Return for each page a function that makes its record."""
    names = fabric.nic_names, fabric.port_names_or_none
    return {
        f"{records.PAGE}{number}": partial(records.of_page, pages.columns, part, *names)
        for number, part in pages.split()
    }


def of_links(controller: Controller) -> Records:
    out = controller.network.health.out
    return {records.LINKS: records.of_links(out, controller.fabric.port_names)}


def of_fits(fits: Mapping[int, list[StoredFit]], fabric: Fabric) -> Records:
    return {
        records.FITS + fabric.topology.switches[router].name: partial(
            records.of_fits, own, fabric.port_names
        )
        for router, own in fits.items()
    }


def checkpoint(store: WriteBehindStore, controller: Controller, changes: Changes) -> bool:
    """After a step. Tell whether the hosts that are told of moves should wait for the store."""
    is_idle = not store.unwritten
    if changes.links_changed:
        store.note(of_links(controller))
    pages = np.unique(changes.moved // PAGE_ROWS) if len(changes.moved) else changes.moved
    is_awaited = 0 < len(pages) <= PAGES_AT_A_TIME and store.is_prompt
    if not is_awaited:
        pages = unsaved_pages(controller.table, _UNAWAITED_PAGES) if is_idle else pages[:0]
    if len(pages):
        store.note(of_pages(controller.take_pages(pages), controller.fabric))
    elif is_idle and (fits := controller.take_fits(_FITS_AT_A_TIME)):
        store.note(of_fits(fits, controller.fabric))
    return is_awaited


async def finish(store: WriteBehindStore, controller: Controller) -> None:
    """Store the rest before the daemon stops."""
    deadline = time.monotonic() + _FINISHING_SECONDS
    while store.is_prompt and time.monotonic() < deadline:
        if not len(pages := unsaved_pages(controller.table, PAGES_AT_A_TIME)):
            return
        store.note(of_pages(controller.take_pages(pages), controller.fabric))
        await store.flush()
