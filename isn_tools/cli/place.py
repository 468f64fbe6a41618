"""`isn place`."""

import time
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Table

from isn_common.options import TlsOption
from isn_controller.errors import InputError, plain, rounded
from isn_tools.cli.console import JsonOption, TopologyOption, connect, only_one, print_json
from isn_tools.cli.terminal import err, out
from isn_tools.place.aims import Aim

if TYPE_CHECKING:
    from isn_tools.place.pool import Pool
    from isn_tools.profile.profile import Profile

_USUAL_BYTES = 1e9


class Form(str, Enum):
    SLURM = "slurm"
    SRUN = "srun"
    MPI = "mpi"
    TORCHRUN = "torchrun"


def place(
    topology: TopologyOption,
    gpus: Annotated[int | None, typer.Option(help="How many accelerators the job needs.")] = None,
    profile: Annotated[Path | None, typer.Option(help="What it sends; see `isn profile`.")] = None,
    layouts: Annotated[
        list[str] | None,
        typer.Option("--layout", help="In place of both: its sizes, like tp=8,dp=16:2GB,pp=4."),
    ] = None,
    pxn: Annotated[
        bool, typer.Option("--pxn", help="Keep its all-to-all on the rails, as PXN does.")
    ] = False,
    hosts: Annotated[
        str | None, typer.Option(help="Only order these, given as a Slurm node list.")
    ] = None,
    running_files: Annotated[
        list[Path] | None, typer.Option("--running", help="A file of the running jobs.")
    ] = None,
    controller: Annotated[
        str | None, typer.Option(envvar="ISN_CONTROLLER", help="Or ask this one for them.")
    ] = None,
    tls: TlsOption = None,
    vendor: Annotated[list[str] | None, typer.Option(help="Only this; may be repeated.")] = None,
    site: Annotated[list[str] | None, typer.Option(help="Only here; may be repeated.")] = None,
    memory: Annotated[str | None, typer.Option(help="The least for each accelerator.")] = None,
    prefer: Annotated[
        Aim, typer.Option(case_sensitive=False, help="What comes first.")
    ] = Aim.BALANCE,
    form: Annotated[
        Form | None,
        typer.Option("--format", case_sensitive=False, help="Print only a node list or host file."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Advise which hosts a job should have, and in what order."""
    layout = only_one("--layout", layouts)
    running = only_one("--running", running_files)
    if gpus is None and hosts is None and layout is None:
        raise InputError("give --gpus or --layout, or --hosts to order those that were granted")
    if layout is not None and profile:
        raise InputError("give --layout or --profile, not both")
    if gpus is not None and gpus < 1:
        raise InputError(f"--gpus must be at least 1, not {gpus}")
    if form and as_json:
        raise InputError("give --format or --json, not both")
    from isn_controller.topology.fabric import Fabric
    from isn_controller.topology.file import load_topology
    from isn_controller.topology.inventory import parse_memory
    from isn_controller.warmup import compile_allocator, is_compiled
    from isn_tools import hostlists
    from isn_tools.place import advice
    from isn_tools.place.layouts import LayoutJob
    from isn_tools.place.pool import Pool
    from isn_tools.place.reasons import describe
    from isn_tools.place.request import Request
    from isn_tools.place.running import from_controller, from_file
    from isn_tools.plan.layout import parse_layout
    from isn_tools.profile.file import load_profile

    pool, notes = Pool(Fabric(load_topology(topology))), list[str]()
    job: Profile | LayoutJob
    if layout is not None:
        sizes = parse_layout(layout)
        if gpus not in (None, sizes.ranks):
            raise InputError(f"--layout has {sizes.ranks:,} ranks, and --gpus is {gpus:,}")
        if sizes.hosts:
            raise InputError("--layout takes no hosts here; give those to be ordered as --hosts")
        gpus = sizes.ranks
        job = LayoutJob(pool, sizes, pxn)
        if job.unsized:
            notes.append(f"A rank is taken to send 1 GB a step in {', '.join(job.unsized)}.")
    else:
        job = load_profile(profile) if profile else _usual_profile(pool, notes)
    granted = pool.named(hostlists.expand(hosts or ""))
    if hosts is not None and not granted:
        raise InputError("--hosts is empty")
    wanted = gpus or int(pool.gpus[granted].sum())
    request = Request(wanted, _listed(vendor), _listed(site), parse_memory(memory) if memory else 0)
    if running:
        others = from_file(pool, running, notes)
    elif controller:
        others = from_controller(pool, connect(controller, tls).flows())
        notes.append("The controller knows only the jobs that have flows now.")
    else:
        others = []
        notes.append("No --running or --controller was given, so every host counts as free.")
    if not is_compiled():
        err.print("compiling the allocator, once; this takes about half a minute")
    compile_allocator()

    began = time.perf_counter()
    if granted:
        options, model = advice.order(pool, granted, request, job, others)
    else:
        options, model = advice.place(pool, request, job, others, prefer)
    if not model.profile.compute_seconds:
        notes.append("The job has no compute time, so only communication is weighed.")
    best = describe(options[0], model, None)
    rest = [describe(option, model, options[0]) for option in options[1:]]
    if prefer is Aim.ENERGY and best["step_joules"] is None:
        notes.append("Energy could not be weighed, since hosts have no `power` in the topology.")
    if as_json:
        extra = {"alternatives": rest, "notes": notes, "solve_seconds": time.perf_counter() - began}
        print_json({"measurement": "predicted", **best, **extra})
        return
    if form:
        print(_host_file(form, best))
    else:
        _show([best, *rest])
    for note in notes:
        err.print(plain(note), soft_wrap=True)


def _listed(values: list[str] | None) -> tuple[str, ...]:
    return tuple(name.strip() for value in values or () for name in value.split(","))


def _usual_profile(pool: "Pool", notes: list[str]) -> "Profile":
    from isn_tools.place.prediction import USUAL_SHARE
    from isn_tools.profile.profile import Part, Pattern, Profile

    notes.append(
        f"No --profile was given, so the job is taken for a ring that sends 1 GB a step, in "
        f"{USUAL_SHARE:.0%} of its time at best."
    )
    seconds = _USUAL_BYTES * 8 / max(pool.host_bps.max(), 1)
    return Profile((Part(Pattern.RING, _USUAL_BYTES),), seconds * (1 / USUAL_SHARE - 1))


def _host_file(form: Form, option: dict[str, Any]) -> str:
    if form is Form.SLURM:
        return str(option["nodelist"])
    lines = {
        Form.SRUN: lambda host, gpus: "\n".join([host] * gpus),
        Form.MPI: lambda host, gpus: f"{host} slots={gpus}",
        Form.TORCHRUN: lambda host, _: host,
    }
    return "\n".join(map(lines[form], option["hosts"], option["gpus"]))


def _show(options: list[dict[str, Any]]) -> None:
    headers = ("best for", "step", "of it network", "harm", "energy a step", "fragmentation")
    table = Table("", *headers, box=None, pad_edge=False)
    for number, option in enumerate(options, 1):
        joules = option["step_joules"]
        table.add_row(
            str(number),
            option["aim"],
            *(f"{rounded(option[key])} s" for key in ("step_seconds", "network_seconds")),
            f"{option['harm']:.0%}",
            "unknown" if joules is None else f"{rounded(joules / 1000)} kJ",
            f"{option['fragmentation']:.0%}",
        )
    out.print("Predicted, not measured. The first is advised.")
    out.print(table)
    for number, option in enumerate(options, 1):
        out.print(f"\n{number}. {option['nodelist']}", style="bold", soft_wrap=True)
        for reason in option["reasons"]:
            out.print(f"   {plain(reason)}", soft_wrap=True)
