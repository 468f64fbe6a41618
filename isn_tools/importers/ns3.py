"""The topology files of HPCC, ASTRA-sim and SimAI, for ns-3.

After a header come the switches' ids, and then `a b rate delay error` for each link. The header is
`nodes switches links`, or SimAI's `nodes gpus_per_server nvswitches switches links gpu_type`.
"""

from collections import defaultdict

from isn_controller.errors import InputError
from isn_controller.topology.clos import MAX_LINKS
from isn_controller.topology.lines import split_lines
from isn_controller.topology.model import Port
from isn_controller.topology.units import parse_rate
from isn_tools.importers.cabling import Cable
from isn_tools.importers.facts import Facts, Source


def _number(word: str) -> int:
    if not word.isdecimal() or len(word) > 9:
        raise InputError(f"expected a node's id or a count, not {word[:40]!r}")
    return int(word)


def read(source: Source, facts: Facts) -> None:
    lines = enumerate(split_lines(source.path, source.text), 1)
    rows = ((number, words) for number, line in lines if (words := line.partition("#")[0].split()))
    line, header = next(rows, (1, []))
    found: list[tuple[int, int, int, float]] = []
    try:
        if len(header) != 3 and len(header) < 6:
            raise InputError("the header must give the numbers of nodes, switches and links")
        counts = header[:5] if len(header) > 3 else [header[0], "1", "0", *header[1:]]
        nodes, per_host, nvswitches, switches, links = map(_number, counts)
        announced = nvswitches + switches
        if max(links, announced) > MAX_LINKS:
            raise InputError(f"more than {MAX_LINKS:,} links or switches, which is the limit")
        ids: list[int] = []
        while len(ids) < announced and (row := next(rows, None)):
            line, words = row
            ids += map(_number, words)
        if len(set(ids)) != announced or not per_host:
            raise InputError(f"the header announces {announced} switches; {len(set(ids))} follow")
        for line, words in rows:
            if len(found) == links:  # HPCC's samples end with an explanation
                if words[0].isdecimal():
                    facts.note("links past the header's count were left out, as ns-3 does")
                break
            if len(words) < 3:
                raise InputError("a link needs two nodes and a rate, like: 0 320 100Gbps 1us 0")
            a, b = map(_number, words[:2])
            if max(a, b) >= nodes:
                raise InputError(f"node {max(a, b)} is not among the {nodes} in the header")
            found.append((a, b, line, parse_rate(words[2])))
        if len(found) < links:
            raise InputError(f"the header announces {links} links; the file has {len(found)}")
    except InputError as error:
        raise source.error(line, error) from None

    inside = set(ids[:nvswitches])
    fabric = set(ids[nvswitches:])
    found = [link for link in found if inside.isdisjoint(link[:2])]
    ends = [node for link in found for node in link[:2]]
    ports: dict[int, Port] = {}
    used: dict[str, int] = defaultdict(int)
    for end in sorted(range(len(ends)), key=ends.__getitem__):  # a GPU's ports are neighbours
        is_switch = ends[end] in fabric
        name = f"s{ends[end]}" if is_switch else f"h{ends[end] // per_host}"
        ports[end] = Port(name, str(used[name] + 1) if is_switch else f"eth{used[name]}")
        used[name] += 1
        facts.kinds[name] = "switch" if is_switch else "host"
        if is_switch:
            facts.bridges.add(name)
        elif len(header) > 3:
            facts.gpus[name] = per_host
    for i, (_, _, line, rate_bps) in enumerate(found):
        facts.add(Cable(ports[2 * i], ports[2 * i + 1], str(source.path), line, rate_bps))
    if len(header) > 3:
        facts.note(f"each {per_host} GPUs are one host, and NVSwitch links were left out")
    facts.note("nodes are named by their ids, like h0 and s320, and ports in order of their links")
