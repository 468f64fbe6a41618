"""Flows from an htsim connection matrix."""

import re
from pathlib import Path

from isn_controller.errors import InputError
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.lines import split_lines
from isn_tools.plan.traffic import Demand, Traffic

_START = re.compile(r"(?:\s*#.*\n)*\s*nodes[ \t]+\d+\s", re.IGNORECASE)
_CONNECTION = re.compile(r"(\d{1,9})\s*->\s*(\d{1,9})((?: [\w.+-]+)*)")
#: A key and its number, or a flag such as `msg`, which has none.
_FIELD = re.compile(r" ([a-z_]\w*)(?: ([-+.\d]\S*))?")


def is_matrix(text: str) -> bool:
    return bool(_START.match(text[:10_000]))


def read_matrix(path: Path, text: str, fabric: Fabric) -> Traffic:
    traffic = Traffic()
    counts: dict[str, int] = {}
    nics: list[int] = []
    #: Where in the flows each connection is that carries messages, by its ends and its id.
    reused: dict[tuple[int, int, str], int] = {}
    starts = set()
    found = triggered = local = 0
    for number, line in enumerate(split_lines(path, text.lower(), longest=10_000), 1):
        try:
            match line.partition("#")[0].split():
                case ["nodes" | "connections" | "triggers" | "failures" as word, count] if (
                    count.isdecimal() and len(count) < 19
                ):
                    if word in counts:
                        raise InputError(f"{word} is given twice; keep one matrix in a file")
                    counts[word] = int(count)
                    if word == "nodes":
                        nics = _nodes(fabric, int(count), traffic.notes)
                case [] | ["trigger" | "failure", *_]:
                    pass
                case words:
                    src, dst, fields = _connection(" ".join(words), len(nics))
                    found += 1
                    starts.add(fields.get("start"))
                    triggered += "trigger" in fields
                    if src == dst:
                        local += 1
                        continue
                    place = len(traffic.flows)
                    if "msg" in fields and "id" in fields:
                        place = reused.setdefault((src, dst, fields["id"]), place)
                    if place == len(traffic.flows):
                        traffic.add(Demand(nics[src], nics[dst], path.stem, path.stem))
                    flow = traffic.flows[place]
                    size = flow.size_bytes + float(fields.get("size", 0))
                    traffic.flows[place] = flow._replace(size_bytes=size)
        except InputError as error:
            raise InputError(f"{path}:{number}: {error}") from None
    if counts.get("connections", found) != found or not traffic.flows:
        stated = counts.get("connections", "no")
        raise InputError(f"{path}: it announces {stated} connections, and has {found}")
    if found > len(traffic.flows) + local:
        traffic.notes.append("Messages with the same ends and id were added up as one connection.")
    if triggered or len(starts) > 1:
        traffic.notes.append("Start times and triggers in the matrix were ignored.")
    if counts.get("failures"):
        traffic.notes.append(
            "Failures in the matrix were ignored; mark links `down` in the topology."
        )
    if local:
        traffic.notes.append(f"{local} connections from a node to itself were left out.")
    return traffic


def _connection(line: str, nodes: int) -> tuple[int, int, dict[str, str]]:
    match = _CONNECTION.fullmatch(line)
    if not match or _FIELD.sub("", match[3]):
        raise InputError(f"{line[:60]!r} is not a connection, like: 0->5 start 0 size 2000000")
    src, dst = int(match[1]), int(match[2])
    if max(src, dst) >= nodes:
        raise InputError(f"node {max(src, dst)} is not among the {nodes} that the file announces")
    fields = dict(_FIELD.findall(match[3]))
    if not re.fullmatch(r"\d{1,18}", size := fields.get("size", "0")):
        raise InputError(
            f"size {size!r:.60} is not a number of bytes" if size else "size has no number"
        )
    return src, dst, fields


def _nodes(fabric: Fabric, count: int, notes: list[str]) -> list[int]:
    if count > len(fabric.nics):
        raise InputError(
            f"the matrix has {count} nodes, and {fabric.topology.name} only {len(fabric.nics)} "
            "NICs; `isn topology generate` can make a fabric that fits"
        )
    hosts = [fabric.training_nics(host)[0] for host in fabric.host_nics]
    nics = hosts[:count] if count <= len(hosts) else list(range(count))
    kind = "hosts" if count <= len(hosts) else "NICs"
    notes.append(f"The matrix's nodes are the topology's {kind} in order; 0 is {fabric.nics[0]}.")
    return nics
