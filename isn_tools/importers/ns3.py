"""The topology files of HPCC, ASTRA-sim and SimAI, for ns-3.

After a header come the switches' ids, and then `a b rate delay error` for each link. The header is
`nodes switches links`, or SimAI's `nodes gpus_per_server nvswitches switches links gpu_type`.
"""

from collections import Counter
from pathlib import Path

from isn_controller.errors import InputError
from isn_controller.textfile import read_text
from isn_controller.topology.clos import MAX_LINKS
from isn_controller.topology.lines import split_lines
from isn_controller.topology.model import Port
from isn_controller.topology.units import parse_rate
from isn_tools.importers.cabling import Cable, Cabling


def _number(word: str) -> int:
    if not word.isdecimal() or len(word) > 9:
        raise InputError(f"expected a node's id or a count, not {word[:40]!r}")
    return int(word)


def read(path: Path) -> Cabling:
    lines = enumerate(split_lines(path, read_text(path)), 1)
    rows = ((number, words) for number, line in lines if (words := line.partition("#")[0].split()))
    cabling, line = Cabling(guessed_hosts=False), 1
    try:
        line, header = next(rows, (1, []))
        if len(header) == 3:
            (nodes, switches, links), per_host, nvswitches = map(_number, header), 1, 0
        elif len(header) >= 6:
            nodes, per_host, nvswitches, switches, links = map(_number, header[:5])
            cabling.inventory = {"gpus": per_host}
            cabling.notes.append(
                f"each {per_host} GPUs are one host, and NVSwitch links were left out"
            )
        else:
            raise InputError("the header must give the numbers of nodes, switches and links")
        if max(links, nvswitches + switches) > MAX_LINKS:
            raise InputError(f"more than {MAX_LINKS:,} links or switches, which is the limit")
        ids: list[int] = []
        while len(ids) < nvswitches + switches and (row := next(rows, None)):
            line = row[0]
            ids += map(_number, row[1])
        if len(set(ids)) != nvswitches + switches or not per_host:
            raise InputError(
                f"the header announces {nvswitches + switches} switches, and {len(set(ids))} follow"
            )
        inside, fabric, ports, found = (
            set(ids[:nvswitches]),
            set(ids[nvswitches:]),
            Counter[str](),
            0,
        )

        def port(node: int) -> Port:
            name = f"s{node}" if node in fabric else f"h{node // per_host}"
            ports[name] += 1
            cabling.hosts.update([name] * (node not in fabric))
            return Port(name, str(ports[name]) if node in fabric else f"eth{ports[name] - 1}")

        for line, words in rows:
            if found >= links and not words[0].isdecimal():
                break  # HPCC's samples end with an explanation
            if len(words) < 3:
                raise InputError("a link needs two nodes and a rate, like: 0 320 100Gbps 1us 0")
            a, b, rate_bps, found = (
                _number(words[0]),
                _number(words[1]),
                parse_rate(words[2]),
                found + 1,
            )
            if max(a, b) >= nodes:
                raise InputError(
                    f"node {max(a, b)} is not among the {nodes} that the header announces"
                )
            if found <= links and not inside & {a, b}:
                cabling.add(Cable(port(a), port(b), line, rate_bps))
        if found < links:
            raise InputError(f"the header announces {links} links, and the file ends after {found}")
    except InputError as error:
        raise InputError(f"{path}:{line}: {error}") from None
    if found > links:
        cabling.notes.append(
            f"{found - links} links past the header's count were left out, as ns-3 does"
        )
    cabling.notes.append(
        "nodes are named by their ids, like h0 and s320, and ports in order of their links"
    )
    return cabling
