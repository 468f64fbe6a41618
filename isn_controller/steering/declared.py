"""A CRC that the topology declares for a switch. It is used once probes have borne it out."""

from isn_controller.allocator.crc import Crc
from isn_controller.allocator.ports import Ports, hash_ports
from isn_controller.steering.hops import Hop, Hops, ProbeKey
from isn_controller.topology.headers import Header

#: Agreeing answers that it takes, and pairs of NICs.
_AGREEMENTS = 24


class DeclaredCrc:
    def __init__(self, crc: Crc, hops: Hops) -> None:
        self._crc = crc
        self._hops = hops
        self._agreements = 0
        #: A CRC with a field wrong can be right for all ports of one pair of NICs, by chance.
        self._pairs: set[tuple[int, int]] = set()

    @property
    def is_trusted(self) -> bool:
        return self._agreements >= _AGREEMENTS

    @property
    def holds_for_all(self) -> bool:
        return len(self._pairs) >= _AGREEMENTS

    def holds_for(self, header: Header) -> bool:
        return self.holds_for_all or header[:2] in self._pairs

    def agree(self, header: Header, is_new: bool) -> None:
        self._agreements += is_new
        if not self.holds_for_all:
            self._pairs.add(header[:2])

    def predict(self, key: ProbeKey) -> int:
        members = self._hops.members(key)
        return members[self._crc.of_header(self._hops.fields(key.header)) % len(members)]

    def sift(self, hop: Hop, header: Header, ports: Ports) -> Ports:
        """Return the ports that it sends over the hop's link."""
        fields = self._hops.fields(hop.key(header, 0).header)
        hashes = hash_ports(self._crc, fields, "dst_port" if hop.backward else "src_port", ports)
        return ports.compress(hashes % len(hop.among) == hop.among.index(hop.link))
