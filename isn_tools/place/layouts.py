"""A job that is given by its layout, as flows between the NICs of some hosts."""

from collections.abc import Iterator, Sequence

import numpy as np

from isn_controller.allocator.graph import IndexArray
from isn_tools.place.jobs import Flows
from isn_tools.place.pool import Pool
from isn_tools.plan.layout import Connections, Layout, connections
from isn_tools.profile.profile import Part, Pattern, Profile

#: What a rank sends in each pattern whose size is not stated.
USUAL_BYTES = 1e9


class LayoutJob:
    def __init__(self, pool: Pool, layout: Layout, pxn: bool) -> None:
        self._pool = pool
        self._layout = layout
        self._pxn = pxn
        #: By the number of GPUs on each host.
        self._connections: dict[tuple[int, ...], dict[str, Connections]] = {}
        most = max(int(pool.gpus.max()), 1)
        hosts = -(-layout.ranks // most)
        fewest = self._among((most,) * hosts)
        self.unsized = [kind for kind in fewest if kind not in layout.sent_bytes]
        parts = (
            Part(Pattern.RING, self._bytes(kind) * found.share.sum() / hosts)
            for kind, found in fewest.items()
        )
        #: What it sends on the fewest hosts, which bounds its time on any.
        self.profile = Profile(tuple(parts), layout.compute_seconds)

    def turns(self, hosts: Sequence[int]) -> Iterator[tuple[Flows, float]]:
        """Yield each pattern's flows, with the bytes that their parts are of."""
        pool = self._pool
        gpus = [
            [nic if pool.nic_bps[nic] else pool.nics[host, 0] for nic in gpu]
            for host in hosts
            for gpu in pool.fabric.gpu_nics(pool.names[host])
        ]
        ports = max(map(len, gpus))
        nics = np.array([[gpu[port % len(gpu)] for port in range(ports)] for gpu in gpus], np.int32)
        for kind, found in self._among(tuple(pool.gpus[list(hosts)].tolist())).items():
            part = np.repeat(found.share / ports, ports)
            flows = Flows(
                nics[found.src].ravel(), nics[found.dst].ravel(), part, np.ones(len(part))
            )
            yield flows, self._bytes(kind)

    def _bytes(self, kind: str) -> float:
        return self._layout.sent_bytes.get(kind, USUAL_BYTES)

    def _among(self, gpus: tuple[int, ...]) -> dict[str, Connections]:
        if gpus not in self._connections:
            host: IndexArray = np.repeat(np.arange(len(gpus)), gpus)[: self._layout.ranks]
            self._connections = {gpus: dict(connections(self._layout, host, self._pxn))}
        return self._connections[gpus]
