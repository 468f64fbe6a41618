"""`isn submit` and `isn withdraw`."""

import time
from collections import Counter
from typing import Annotated, Any

import typer

from isn_common.options import ControllerOption, TlsOption
from isn_controller.defaults import DEFAULT_CONTROLLER
from isn_controller.errors import InputError, counted
from isn_tools.cli.console import JsonOption, connect, only_one, print_json
from isn_tools.cli.sources import (
    ALL_USES,
    FlowsOption,
    MapOption,
    MoreLogsArgument,
    NcclLogOption,
    NcclUseOption,
    read_traffic,
)
from isn_tools.cli.terminal import err, out

_CONFIRM_SECONDS = 3.0
_MAX_REASONS = 5


def submit(
    more_logs: MoreLogsArgument = None,
    flow_files: FlowsOption = None,
    nccl_log: NcclLogOption = None,
    job: Annotated[
        str | None, typer.Option(help="The job of all these flows, in place of the file's.")
    ] = None,
    maps: MapOption = None,
    nccl_use: NcclUseOption = ALL_USES,
    controller: ControllerOption = DEFAULT_CONTROLLER,
    tls: TlsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Pin the flows of a job that has no agent, such as NCCL over RoCE, until it is withdrawn."""
    from isn_controller.errors import check_name
    from isn_controller.topology.fabric import Fabric
    from isn_tools.plan import standing

    flows = only_one("--flows", flow_files)
    if bool(flows) == bool(nccl_log) or (more_logs and not nccl_log):
        raise InputError("give the flows by one of --flows FILE or --nccl-log LOG…")
    if job is not None:
        check_name("--job", job)
    client = connect(controller, tls)
    fabric = Fabric(client.hosts())
    traffic = read_traffic(fabric, flows, [*(nccl_log or ()), *(more_logs or ())], maps, nccl_use)
    traffic.assume_roce()
    intents = standing.intents(traffic, fabric, job)
    jobs = list(dict.fromkeys(intent.job for intent in intents))
    replaced = client.call("Submit", intents=intents).replaced
    for note in traffic.notes:
        err.print(f"note: {note}", soft_wrap=True)

    deadline, pause = time.monotonic() + _CONFIRM_SECONDS, 0.05 + len(intents) / 10_000
    while True:
        time.sleep(pause)
        pause *= 2
        rows = [row for row in client.flows(jobs) if not row["agent"]]
        settled = len(rows) == len(intents) and all(row["state"] != "planned" for row in rows)
        if settled or time.monotonic() > deadline:
            break
    if as_json:
        print_json({"flows": rows})
    else:
        for name in jobs:
            _summarise(name, [row for row in rows if row["job"] == name], replaced[name])


def withdraw(
    job: Annotated[str, typer.Argument(help="A job that was submitted.")],
    controller: ControllerOption = DEFAULT_CONTROLLER,
    tls: TlsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Drop a job's standing intents, and with them its pins."""
    from isn_controller.errors import check_name

    check_name("job", job)
    count = connect(controller, tls).call("Withdraw", job=job).flows
    if as_json:
        print_json({"job": job, "withdrawn": count})
    else:
        out.print(f"{job}: withdrew {counted(count, 'flow')}", soft_wrap=True)


def _summarise(job: str, rows: list[dict[str, Any]], replaced: int) -> None:
    def fate(row: dict[str, Any]) -> str:
        if row["state"] == "fallen_back":
            return f"left to ECMP: {row['reason']}"
        if row["state"] == "planned":
            return "waiting for a switch to confirm"
        return "pinned" if row["mechanism"] == "pin" else "with only one way to go"

    instead = f", in place of its earlier {replaced:,}" * bool(replaced)
    out.print(f"{job}: holding {counted(len(rows), 'flow')}{instead}", soft_wrap=True)
    fates = Counter(map(fate, rows)).most_common()
    for text, count in fates[:_MAX_REASONS]:
        out.print(f"  {count:,} {text}", soft_wrap=True)
    if rest := sum(count for _, count in fates[_MAX_REASONS:]):
        out.print(f"  {rest:,} more; see `isn flows`")
