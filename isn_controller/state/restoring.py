"""Filling a new controller from records. Start-up, failover and reload all use this."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from typing import Any, TypeVar

import numpy as np

from isn_controller.allocator.graph import NO_LINK
from isn_controller.controller import Controller
from isn_controller.errors import InputError
from isn_controller.flows.intents import STANDING, Columns, joined, objects, select
from isn_controller.flows.pages import PAGE_ROWS, index_by_agent, slices
from isn_controller.state import records, version_1
from isn_controller.state.interface import Damaged
from isn_controller.topology.fabric import Fabric

_Read = TypeVar("_Read")


@dataclass
class Restored:
    #: The orders' records, as this release writes them.
    orders: dict[str, Any] = field(default_factory=dict)
    #: By job: which of its standing intents the topology has no place for.
    dropped: dict[str, str] = field(default_factory=dict)
    #: By key: what is wrong with a record, which was left out.
    damaged: dict[str, str] = field(default_factory=dict)
    #: The keys of records that nothing needs any more.
    obsolete: list[str] = field(default_factory=list)


def obey(controller: Controller, orders: Mapping[str, Any]) -> list[str]:
    """Put drains, disabled jobs and releases in force. Return why a drain has no effect."""
    cables, notes = set(), []
    for target in orders.get(records.DRAINED) or ():
        try:
            cables |= controller.network.cables_of([target])
        except InputError as error:
            notes.append(f"the drain of {target} has no effect: {error}")
    controller.set_drained(cables)
    controller.set_disabled(orders.get(records.DISABLED) or ())
    controller.set_released(set(orders.get(records.RELEASED) or ()))
    return notes


def restore(controller: Controller, stored: dict[str, Any], now: float) -> Restored:
    """This empties `stored`, to save memory."""
    reader = _Reader(controller.fabric, stored)
    links = reader.read(records.LINKS, partial(records.to_links, fabric=controller.fabric))
    flows = reader.read_flows()
    restored = reader.restored
    for key in (records.DRAINED, records.DISABLED, records.RELEASED):
        if names := reader.read(key, records.to_names):
            restored.orders[key] = names
    obey(controller, restored.orders)
    controller.restore(flows, links or {}, now)
    for key in [key for key in stored if key.startswith(records.FITS)]:
        fits = reader.read(key, partial(records.to_fits, fabric=controller.fabric))
        router = controller.fabric.switch_index.get(key.removeprefix(records.FITS))
        if router is None or not fits:
            restored.obsolete.append(key)
            continue
        for members, fit in fits:
            controller.restore_fit(router, members, fit)
    # A page is written again if any of its flows did not come back.
    kept = flows["row"] if flows else np.zeros(0, np.int64)
    used = np.bincount(kept[kept > 0] // PAGE_ROWS, minlength=max(reader.page_sizes, default=0) + 1)
    for number, size in reader.page_sizes.items():
        if used[number] != size:
            restored.obsolete.append(f"{records.PAGE}{number}")
            controller.mark_unsaved(np.array([number]))
    return restored


class _Reader:
    def __init__(self, fabric: Fabric, stored: dict[str, Any]) -> None:
        self._fabric = fabric
        self._stored = stored
        self.restored = Restored()
        #: By number: how many flows each page held.
        self.page_sizes: dict[int, int] = {}

    def read(self, key: str, convert: Callable[[Any], _Read]) -> _Read | None:
        if key not in self._stored:
            return None
        record = self._stored.pop(key)
        try:
            if isinstance(record, Damaged):
                raise ValueError(record.cause)
            return convert(record)
        except records.DAMAGE as error:
            self.restored.damaged[key] = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            return None

    def read_flows(self) -> Columns | None:
        """The orders say which standing flows exist, and the pages where they were."""
        placed, own = self._read_pages()
        places: dict[str, dict[str, int]] = {}
        numbers = np.arange(len(placed["id"]))
        for part in slices(len(numbers)):
            index_by_agent(places, select(placed, part), numbers[part])
        parts = []
        if own:
            own["agent"] = placed["agent"][own["place"]]
            own["standing"] = np.zeros(len(own["id"]), np.bool_)
            latest = [
                places[agent][each] for agent, each in zip(own["agent"], own["id"], strict=True)
            ]
            parts.append(select(own, records.has_ends(own) & (own["place"] == latest)))
        for key in self._keys(records.JOB):
            agent = STANDING + key.removeprefix(records.JOB)
            if job := self.read(key, partial(self._read_job, key)):
                count = len(job["id"])
                found = map(places.pop(agent, {}).get, job["id"], repeat(-1))
                job["place"] = np.fromiter(found, np.int64, count)
                job["agent"] = objects(repeat(agent, count))
                job["standing"] = np.ones(count, np.bool_)
                job["given_port"] = np.zeros(count, np.uint16)
                job["steered"] = np.empty(count, object)
                parts.append(job)
        if not parts:
            return None
        flows = joined(parts)
        flows["row"] = np.append(placed["row"], 0)[flows["place"]]
        nowhere = np.full((1, placed["home"].shape[1]), NO_LINK, np.int32)
        home = flows["home"] = np.concatenate([placed["home"], nowhere])[flows["place"]]
        # A path counts only from its sender's own link, and up to a port that is still there.
        home[home[:, 0] != self._fabric.graph.nic_link[flows["header"][:, 0]]] = NO_LINK
        home[np.maximum.accumulate(home == NO_LINK, axis=1)] = NO_LINK
        return flows

    def _keys(self, start: str) -> list[str]:
        return [key for key in self._stored if key.startswith(start)]

    def _read_job(self, key: str, record: Any) -> Columns:
        record = version_1.job(record)
        records.to_names([record["owner"]])
        intents, why = records.to_intents(record["columns"], self._fabric)
        if len(set(intents["id"])) < len(intents["id"]):
            raise ValueError("two intents have one id")
        self.restored.orders[key] = record
        if (known := records.has_ends(intents)).all():
            return intents
        job = key.removeprefix(records.JOB)
        count = f"{np.count_nonzero(~known):,} of {len(known):,}"
        self.restored.dropped[job] = (
            f"some standing intents of {job} have no effect ({count}): {why}"
        )
        return select(intents, known)

    def _read_pages(self) -> tuple[Columns, Columns | None]:
        old = {}
        for key in self._keys(version_1.FLOWS):
            self.restored.obsolete.append(key)
            if record := self.read(key, partial(version_1.checked_flows, key)):
                old[key] = record
        pages = [records.to_page(None, page, self._fabric) for page in version_1.pages(old)]
        for key in self._keys(records.PAGE):
            if page := self.read(key, partial(self._read_page, key.removeprefix(records.PAGE))):
                pages.append(page)
        hops = 2 * self._fabric.graph.tiers
        blank: Columns = {"row": np.zeros(0, np.int64), "home": np.zeros((0, hops), np.int32)}
        parts = [blank | {"agent": objects(()), "id": objects(())}]
        own = []
        start = 0
        for placed, intents in pages:
            if intents:
                intents["place"] += start
                own.append(intents)
            parts.append(placed)
            start += len(placed["id"])
        return joined(parts), joined(own) if own else None

    def _read_page(self, name: str, record: Any) -> tuple[Columns, Columns | None]:
        if str(number := int(name)) != name:
            raise ValueError("its key is not a page's")
        page = records.to_page(number, record, self._fabric)
        self.page_sizes[number] = len(page[0]["id"])
        return page
