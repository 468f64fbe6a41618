"""`isn status`."""

from itertools import groupby

from isn_common.options import ControllerOption, TlsOption
from isn_controller.defaults import DEFAULT_CONTROLLER
from isn_controller.errors import counted
from isn_tools.cli.console import JsonOption, connect
from isn_tools.cli.watching import Document, IntervalOption, WatchOption, columns, show

_MOST_JOBS, _MOST_OF_A_KIND = 8, 4
_ROLES = {"leader": "leads", "observer": "only observes", "standby": "stands by for"}


def status(
    watch: WatchOption = False,
    interval: IntervalOption = 2,
    controller: ControllerOption = DEFAULT_CONTROLLER,
    tls: TlsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the switches, links, agents and jobs on one screen, and what needs attention."""
    show(connect(controller, tls).status, _draw, as_json, interval if watch else None)


def _draw(status: Document) -> list[str]:
    if status["role"] == "loading":
        return [f"The controller at {status['address']} is loading its state."]
    lines = [
        f"The controller at {status['address']} {_ROLES[status['role']]} {status['topology']}."
    ]
    if status["role"] == "standby":
        return [*lines, f"{status['attention'][0]['text'].partition('; ')[2].capitalize()}."]
    return [*lines, *columns(_counts(status)), "", *_jobs(status["jobs"]), "", *_attention(status)]


def describe_links(links: int, in_service: int, unknown: int) -> str:
    if not unknown:
        return f"{in_service:,} of {counted(links, 'link')} in service"
    out = links - in_service - unknown
    counts = (in_service, "in service"), (out, "out of service"), (unknown, "unknown")
    parts = ", ".join(f"{count:,} {words}" for count, words in counts if count)
    return f"{counted(links, 'link')}: {parts}"


def _counts(status: Document) -> list[tuple[str, str]]:
    switches = []
    if programmed := status["programmed_switches"]:
        switches.append(f"{status['forwarding_switches']:,} of {programmed:,} forwarding")
    if left_alone := status["switches_left_alone"]:
        switches.append(f"{left_alone:,} left alone")
    if read := status["read_routers"]:
        switches.append(f"{status['answering_routers']:,} of {read:,} answer SNMP")
    if others := status["switches"] - programmed - read:
        switches.append(f"{others:,} not programmed")
    if foreign := status["foreign_rules"]:
        switches.append(f"{counted(foreign, 'rule')} of others, untouched")
    links = describe_links(status["links"], status["links_in_service"], status["links_unknown"])
    links = links.replace(" links in ", " in ")  # the line has that heading
    if fullest := status["fullest_link"]:
        links += f"; the fullest is {fullest}, at {status['fullest_link_share']:.0%}"
    hosts = f"{status['hosts_with_agents']:,} of {counted(status['hosts'], 'host')}"
    agents = f"{status['agents']:,}, on {hosts}"
    return [("switches", "; ".join(switches)), ("links", links), ("agents", agents)]


def _jobs(jobs: list[Document]) -> list[str]:
    if not jobs:
        return ["No jobs."]
    keys = ("hosts", "flows", "busy", "paced", "confirmed", "planned", "fallen_back")
    rows = [[job["name"], *(f"{job[key]:,}" for key in keys)] for job in jobs[:_MOST_JOBS]]
    lines = columns([["job", *(key.replace("_", " ") for key in keys)], *rows])
    more = len(jobs) - len(rows)
    return [*lines, f"and {counted(more, 'smaller job')}; --json lists all"] if more else lines


def _attention(status: Document) -> list[str]:
    lines = []
    for _, group in groupby(status["attention"], lambda concern: concern["kind"]):
        texts = [f"- {concern['text']}" for concern in group]
        lines += texts[:_MOST_OF_A_KIND]
        if more := len(texts[_MOST_OF_A_KIND:]):
            lines.append(f"  and {more:,} more of this kind; --json lists all")
    return ["Needs attention:", *lines] if lines else ["Nothing needs attention."]
