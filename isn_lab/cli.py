"""The `isn-lab` command. Its heavy parts are imported late: `exec` must stay on one thread."""

import json
import shutil
import signal
from enum import Enum
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from isn_common.command_line import group_by_task, new_app
from isn_controller.errors import InputError
from isn_controller.topology.units import parse_rate
from isn_lab.choices import (
    DEFAULT_BUFFER_KB,
    DEFAULT_MTU,
    ROCE_BUFFER_KB,
    Hashing,
    Interconnect,
    Nics,
    Paths,
    Ring,
    Switching,
    Workload,
    parse_modes,
)
from isn_tools.cli.console import JsonOption, StrategyOption, TopologyOption, run_app
from isn_tools.cli.durations import duration_option
from isn_tools.cli.terminal import err

if TYPE_CHECKING:
    from isn_controller.topology.model import Topology
    from isn_lab.testbed.network import LinkSettings

TASKS = {
    "Measure what ISN gains": {
        "demo": "isn-lab demo --nics roce",
        "run": "isn-lab run --workload alltoall --modes ecmp,isn",
        "train": "isn-lab train --seeds 1",
    },
    "Work in a live lab": {
        "up": "isn-lab up --nics roce --dir /tmp/lab",
        "exec": "isn-lab exec --dir /tmp/lab h1 -- isn status",
        "job": "isn-lab job --dir /tmp/lab --workload nccl-ring --mode isn",
    },
}

app = new_app("isn-lab", "ISN's lab: real packets on an emulated fabric, with Mininet.")


class Tcp(str, Enum):
    CUBIC = "cubic"
    BBR = "bbr"
    RENO = "reno"


DirOption = Annotated[Path, typer.Option("--dir", help="The folder that names a live lab.")]
TcpOption = Annotated[
    Tcp, typer.Option(case_sensitive=False, help="The hosts' congestion control.")
]
BufferOption = Annotated[
    int | None,
    typer.Option(
        min=16,
        max=100_000,
        show_default=f"{DEFAULT_BUFFER_KB}; {ROCE_BUFFER_KB} for RoCE",
        help="Each switch port's queue.",
    ),
]
NicsOption = Annotated[
    Nics,
    typer.Option(case_sensitive=False, help="With roce, hosts have Soft-RoCE NICs, under QEMU."),
]
MtuOption = Annotated[int, typer.Option(min=1280, max=9000, help="Of every link.")]
RateOption = Annotated[
    str | None, typer.Option(help="Scale all links so that the fastest NIC has this rate.")
]
SeedsOption = Annotated[int, typer.Option(min=1, max=1000, help="Run seeds 0 to N-1.")]
FabricOption = Annotated[
    Switching,
    typer.Option(
        "--fabric",
        case_sensitive=False,
        help="Open vSwitch; Linux routers with static routes; or with FRR's BGP and SNMP.",
    ),
]
HashOption = Annotated[
    Hashing,
    typer.Option("--hash", case_sensitive=False, help="With crc, routers hash as silicon does."),
]
ReportOption = Annotated[Path | None, typer.Option(help="Write an HTML report here.")]
_INTERCONNECT = "Their libraries send over fast links of their own, or over the fabric."


def _emulated(
    source: str,
    link_rate: str | None = None,
    strategy: str | None = None,
    switching: Switching = Switching.OVS,
    nics: Nics = Nics.PLAIN,
) -> "Topology":
    from isn_controller.topology.fabric import Fabric
    from isn_controller.topology.file import load_topology
    from isn_controller.topology.strategy import load_planner
    from isn_lab.testbed.adapt import adapt

    rate_bps = parse_rate(link_rate) if link_rate else None
    topology, notes = adapt(load_topology(source), rate_bps, switching, nics)
    load_planner(Fabric(topology), strategy)  # a mistake in it shows before the lab is built
    for note in notes:
        _note(note)
    return topology


def _note(text: str) -> None:
    err.print(f"note: {text}", soft_wrap=True)


def _links(
    switching: Switching,
    nics: Nics,
    tcp: Tcp = Tcp.CUBIC,
    buffer_kb: int | None = None,
    mtu: int = DEFAULT_MTU,
    hashing: Hashing = Hashing.OWN,
) -> "LinkSettings":
    from isn_lab.testbed.network import LinkSettings

    if hashing is Hashing.CRC and switching is Switching.OVS:
        raise InputError("--hash crc is for routers; add --fabric routed or --fabric bgp")
    default_kb = ROCE_BUFFER_KB if nics is Nics.ROCE else DEFAULT_BUFFER_KB
    buffer_bytes = (buffer_kb or default_kb) * 1000
    return LinkSettings(tcp.value, buffer_bytes, mtu, switching, nics, hashing)


def _check_nics(workload: Workload, nics: Nics) -> None:
    if workload.is_nccl and nics is not Nics.ROCE:
        raise InputError(f"{workload.value} needs RoCE NICs; add --nics roce")
    if nics is Nics.ROCE and not workload.is_nccl:
        others = ", ".join(other.value for other in Workload if other.is_nccl)
        raise InputError(f"{workload.value} runs over TCP; with RoCE NICs choose from {others}")


@app.command()
def demo(
    report: ReportOption = Path("isn-demo.html"),
    seeds: SeedsOption = 3,
    switching: FabricOption = Switching.OVS,
    nics: NicsOption = Nics.PLAIN,
    as_json: JsonOption = False,
) -> None:
    """Run an all-reduce with and without ISN, and show the difference."""
    from isn_lab.experiment import Experiment
    from isn_lab.results.terminal import run_and_show

    modes = ["ecmp", "ecmp16", "isn", "ideal"]
    fabric = _emulated("leaf-spine-8", switching=switching, nics=nics)
    workload, seconds = (Workload.NCCL_RING, 3) if nics is Nics.ROCE else (Workload.ALLREDUCE, 1)
    experiment = Experiment(fabric, workload, modes, seeds, seconds, links=_links(switching, nics))
    run_and_show(experiment, as_json, report)


@app.command()
def run(
    command: Annotated[
        list[str] | None, typer.Argument(help="After --: your own workload, run in every host.")
    ] = None,
    topology: TopologyOption = "leaf-spine-8",
    switching: FabricOption = Switching.OVS,
    hashing: HashOption = Hashing.OWN,
    nics: NicsOption = Nics.PLAIN,
    workload: Annotated[
        Workload | None, typer.Option(case_sensitive=False, show_default="allreduce, or nccl-ring")
    ] = None,
    modes: Annotated[
        str, typer.Option(help="Of ecmp,ecmp4,ecmp16,lb,cc,isn,ideal.")
    ] = "ecmp,ecmp16,isn,ideal",
    seeds: SeedsOption = 3,
    seconds: Annotated[float, duration_option("About how long a run lasts at full speed.")] = 4,
    ring: Annotated[
        Ring, typer.Option(help="Every hop crosses leaves; leaf by leaf; or as SynCCL orders it.")
    ] = Ring.CROSSING,
    paths: Annotated[
        Paths,
        typer.Option(case_sensitive=False, help="How SynCCL's flows are held to their paths."),
    ] = Paths.STEER,
    islands: Annotated[
        Interconnect | None,
        typer.Option(case_sensitive=False, help=f"Make two islands, Gloo and MPI. {_INTERCONNECT}"),
    ] = None,
    tcp: TcpOption = Tcp.CUBIC,
    link_rate: RateOption = None,
    buffer_kb: BufferOption = None,
    mtu: MtuOption = DEFAULT_MTU,
    strategy: StrategyOption = None,
    report: ReportOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a workload under several modes."""
    from isn_controller.errors import check_range
    from isn_lab.experiment import Experiment
    from isn_lab.results.terminal import run_and_show

    check_range("--seconds", seconds, 0.1, 3600)
    if command and workload:
        raise InputError("give --workload or a command of your own, not both")
    if command and not shutil.which(command[0]):
        raise InputError(f"cannot run {command[0]}: no such program")
    if nics is Nics.ROCE and (islands or paths is Paths.PIN):
        raise InputError("--islands and --paths are SynCCL's, and do not go with --nics roce")
    if workload:
        _check_nics(workload, nics)
    if islands and workload not in (None, Workload.ALLREDUCE):
        raise InputError("--islands goes with the allreduce workload, or a command of your own")
    names = parse_modes(modes, nics)
    experiment = Experiment(
        _emulated(topology, link_rate, strategy, switching, nics),
        command or workload or (Workload.NCCL_RING if nics is Nics.ROCE else Workload.ALLREDUCE),
        names,
        seeds,
        seconds,
        ring,
        _links(switching, nics, tcp, buffer_kb, mtu, hashing),
        strategy,
        paths,
        islands,
    )
    run_and_show(experiment, as_json, report)


@app.command()
def train(
    topology: TopologyOption = "leaf-spine-8",
    switching: FabricOption = Switching.OVS,
    modes: Annotated[
        str, typer.Option(help="The last also runs with an even batch.")
    ] = "ecmp,lb,cc,isn",
    speeds: Annotated[
        str, typer.Option(help="Of the MPI island, where the Gloo island's is 1.")
    ] = "1,0.75,0.5",
    seeds: SeedsOption = 3,
    steps: Annotated[int, typer.Option(min=1, max=1000, help="Timed, in each run.")] = 3,
    step_seconds: Annotated[float, duration_option("A step's compute, which is a wait.")] = 2,
    islands: Annotated[
        Interconnect, typer.Option(case_sensitive=False, help=_INTERCONNECT)
    ] = Interconnect.PRIVATE,
    link_rate: RateOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train with DDP across two islands of unequal speed, under several modes."""
    from isn_controller.errors import check_range
    from isn_lab.testbed.network import LinkSettings
    from isn_lab.training.experiment import Training
    from isn_lab.training.terminal import run_and_show

    check_range("--step-seconds", step_seconds, 0.1, 60)
    if "ideal" in (names := parse_modes(modes)):
        raise InputError("`ideal` is always run, for the communication efficiency; leave it out")
    try:
        pairings = list(dict.fromkeys(map(float, speeds.split(","))))
    except ValueError:
        raise InputError(f"--speeds takes numbers like 1,0.5, not {speeds!r}") from None
    for speed in pairings:
        check_range("a speed", speed, 0.1, 10)
    fabric, links = (
        _emulated(topology, link_rate, None, switching),
        LinkSettings(switching=switching),
    )
    training = Training(fabric, names, pairings, seeds, steps, step_seconds, islands, links)
    run_and_show(training, as_json)


@app.command()
def up(
    folder: DirOption,
    topology: TopologyOption = "leaf-spine-8",
    switching: FabricOption = Switching.OVS,
    hashing: HashOption = Hashing.OWN,
    nics: NicsOption = Nics.PLAIN,
    seed: Annotated[int, typer.Option(help="Varies the switches' hash.")] = 0,
    tcp: TcpOption = Tcp.CUBIC,
    link_rate: RateOption = None,
    buffer_kb: BufferOption = None,
    mtu: MtuOption = DEFAULT_MTU,
    strategy: StrategyOption = None,
    http_port: Annotated[
        int,
        typer.Option(
            min=0, max=65535, show_default="any", help="For the controller's page, on loopback."
        ),
    ] = 0,
) -> None:
    """Start a lab with a controller and agents, print `ready`, and run until interrupted."""
    from isn_lab import live
    from isn_lab.guest.downloads import fetch_machine

    fabric = _emulated(topology, link_rate, strategy, switching, nics)
    links = _links(switching, nics, tcp, buffer_kb, mtu, hashing)
    if nics is Nics.ROCE:
        fetch_machine(_note)
    err.print(f"starting {fabric.name}; logs go to {folder}", soft_wrap=True)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)

    def ready(page: str) -> None:
        err.print(f"the controller's page is at {page}", soft_wrap=True)
        print("ready", flush=True)

    try:
        live.up(fabric, links, seed, strategy, folder, http_port, ready)
    except KeyboardInterrupt:
        err.print("stopped")


@app.command("exec", context_settings={"allow_interspersed_args": False})
def execute(
    folder: DirOption,
    host: Annotated[str, typer.Argument(help="A host or a switch.")],
    command: Annotated[list[str], typer.Argument(help="After --: what to run there.")],
) -> None:
    """Run a command in a host of a live lab."""
    from isn_lab import live

    if not (command := command[1:] if command[0] == "--" else command):
        raise InputError("give a command after --")
    raise typer.Exit(live.execute(folder, host, command))


@app.command()
def job(
    folder: DirOption,
    workload: Annotated[
        Workload, typer.Option(case_sensitive=False, metavar="nccl-…")
    ] = Workload.NCCL_RING,
    mode: Annotated[str, typer.Option(help="One of ecmp, ecmp4, ecmp16, isn.")] = "isn",
    seconds: Annotated[float, duration_option("About how long a turn lasts at full speed.")] = 2.0,
    ring: Annotated[Ring, typer.Option(metavar="crossing|leaf")] = Ring.CROSSING,
    seed: Annotated[int, typer.Option(help="Varies when the ranks of nccl-mixed start.")] = 0,
    turns: Annotated[
        int | None,
        typer.Option(min=1, show_default="until interrupted", help="How many turns to run."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON a turn.")] = False,
) -> None:
    """Run an NCCL workload in a live lab that has RoCE NICs, and print each turn's speed."""
    from isn_controller.errors import check_range
    from isn_lab.guest.downloads import fetch_nccl
    from isn_lab.nccl import live

    _check_nics(workload, Nics.ROCE)
    check_range("--seconds", seconds, 0.1, 3600)
    first, *others = parse_modes(mode, Nics.ROCE)
    if others or first == "ideal":
        raise InputError(f"--mode is {mode!r}; choose one of ecmp, ecmp4, ecmp16, isn")
    jobs = live.jobs_in(folder, workload, ring, first)
    fetch_nccl(_note)
    with jobs:
        for turn in islice(live.turns(jobs, seed, first, seconds), turns):
            speed = f"{turn['pattern']}: {turn['busbw_bps'] / 1e6:.2f} Mbit/s (emulated)"
            print(json.dumps(turn) if as_json else speed, flush=True)


group_by_task(app, TASKS)


def main() -> None:
    run_app(app)
