"""`isn energy`."""

from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from isn_controller.errors import InputError
from isn_controller.topology.units import format_rate, parse_duration, parse_factor, parse_rate
from isn_tools.cli.console import JsonOption, print_json
from isn_tools.cli.terminal import err

if TYPE_CHECKING:
    from isn_tools.energy.replay import Replay

_POWER, _PREDICT, _SAVING = "Power", "Another run", "ISN against ECMP"


def _option(panel: str, text: str, metavar: str | None = None, **limits: Any) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel=panel, **limits)


def energy(
    run: Annotated[Path, typer.Argument(help="The folder that a synccl.Recorder wrote.")],
    more_logs: Annotated[
        list[str] | None, typer.Argument(metavar="[LOG]...", help="Further power logs.")
    ] = None,
    skip: Annotated[int, typer.Option(min=0, help="Leave out so many first steps.")] = 0,
    power: Annotated[
        list[str] | None, _option(_POWER, "nvidia-smi's CSV, or times and watts.", "[HOST=]LOG")
    ] = None,
    columns: Annotated[str | None, _option(_POWER, "The log's columns, with commas.")] = None,
    shift: Annotated[str, _option(_POWER, "Add this to the log's times, like -8h.")] = "0s",
    averaging: Annotated[
        str | None, _option(_POWER, "What the sensor averages over. Default: the best fit.")
    ] = None,
    watts: Annotated[
        list[str] | None, _option(_POWER, "Like computing=650,communicating=140.", "[KIND:]…")
    ] = None,
    topology: Annotated[
        str | None, _option(_POWER, "For its hosts' watts, and for --saving.")
    ] = None,
    hosts: Annotated[
        str | None, _option(_POWER, "The topology's hosts in rank order, with commas.")
    ] = None,
    ranks: Annotated[int | None, _option(_PREDICT, "With so many.", min=1, max=1 << 20)] = None,
    bandwidth: Annotated[
        str | None, _option(_PREDICT, "At this bus bandwidth, like 200Gbps or 2x.")
    ] = None,
    same_batch: Annotated[
        bool,
        typer.Option(
            "--same-batch", help="Keep the global batch, not each rank's.", rich_help_panel=_PREDICT
        ),
    ] = False,
    ecmp: Annotated[Path | None, _option(_SAVING, "The job's run under ECMP.", "RUN")] = None,
    saving: Annotated[
        bool, typer.Option("--saving", help="Predict it on --topology.", rich_help_panel=_SAVING)
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Account for a training run's time and energy by phase, and predict other runs."""
    from isn_controller.topology.inventory import Inventory
    from isn_tools.cli.energy_tables import show
    from isn_tools.energy import account
    from isn_tools.energy.meters import read_meters
    from isn_tools.energy.powers import assign_powers, parse_stated
    from isn_tools.energy.recording import read_run
    from isn_tools.energy.replay import Replay, Scenario

    for wrong, cause in (
        (more_logs and not power, "give one run; power logs follow --power, and a run --ecmp"),
        ((saving or hosts) and not topology, "--saving and --hosts need --topology"),
        (saving and ecmp, "give --ecmp RUN to compare two runs, or --saving to predict; not both"),
        (same_batch and not ranks, "--same-batch goes with --ranks"),
    ):
        if wrong:
            raise InputError(cause)
    window = None if averaging is None else parse_duration(averaging, bare=True, signed=True)
    if window is not None and window < 0:
        raise InputError("--averaging cannot be negative")
    stated, names = parse_stated(watts or []), (hosts or "").replace(",", " ").split()
    recording = read_run(run, skip)
    notes, inventories = recording.notes, [Inventory(1)] * len(recording.ranks)
    if topology:
        from isn_controller.topology.fabric import Fabric
        from isn_controller.topology.file import load_topology
        from isn_tools.energy import network

        fabric = Fabric(load_topology(topology))
        inventories = network.inventories(fabric, network.rank_nics(recording, fabric, names))
    logs = [*(power or ()), *(more_logs or ())]
    shift_seconds = parse_duration(shift, bare=True, signed=True)
    meters = read_meters(recording, logs, columns, shift_seconds, notes)
    kinds = assign_powers(recording, meters, stated, inventories, window, notes)
    document = account.recorded(recording, kinds, meters, notes)
    document |= {"prediction": None, "saving": None}
    if ranks or bandwidth or saving:
        replay, size = Replay(recording), ranks or recording.size
        work = recording.size / size if same_batch else 1.0
        scenario = Scenario(size, _bandwidth_bps(bandwidth, replay), work)
    if ranks or bandwidth:
        document["prediction"] = account.predicted(recording, kinds, replay, scenario)
    if saving:
        from isn_controller.warmup import is_compiled

        if not is_compiled():
            err.print("Compiling the allocator. This takes half a minute, once.")
        rates = network.ring_bandwidths(fabric, network.ring_of(recording, fabric, names, size))
        document["saving"] = account.predicted_saving(recording, kinds, replay, scenario, *rates)
        if reached := replay.bandwidth_bps:
            notes.append(
                "The saving takes one ring that fills its links, with no other job, headers or "
                f"loss. The run itself reached {format_rate(reached, 3)} (fitted)."
            )
    if ecmp:
        baseline = read_run(ecmp, skip)
        notes += [f"{ecmp}: {note}" for note in baseline.notes]
        document["saving"] = account.recorded_saving(recording, baseline, kinds, notes)
    document["notes"] = list(dict.fromkeys(notes))
    if as_json:
        print_json(_plain(document))
    else:
        show(document)


def _bandwidth_bps(text: str | None, replay: "Replay") -> float | None:
    if text is None:
        return None
    factor = parse_factor(text)
    if factor is None:
        return parse_rate(text)
    if not replay.bandwidth_bps:
        raise InputError("the run shows no bandwidth to multiply; give a rate, like 100Gbps")
    return replay.bandwidth_bps * factor


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value
