"""The `synccl` command."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import mean
from typing import Annotated

import typer

from isn_common.command_line import group_by_task, new_app
from synccl.arrays import named_type
from synccl.cli.bench import HEADING, Bench, Collective, Row, Timing
from synccl.cli.conformance import conform
from synccl.cli.launching import joined, run_here
from synccl.communicator import Communicator
from synccl.errors import CommunicationError
from synccl.islands.choice import adapter, library_of
from synccl.islands.interface import TYPES
from synccl.reductions import reduction

TASKS = {
    "Run one job across launchers": {
        "join": "synccl join --first-rank 2 --world-size 4 --rendezvous h1:29400 train.py",
    },
    "Measure and check": {
        "bench": "synccl bench all_reduce -b 1K -e 64M --ranks 4",
        "conformance": "synccl conformance gloo --ranks 3",
    },
}

app = new_app("synccl", "SynCCL: collectives across vendors' libraries.")

_MAX_BYTES = 16 << 30
_NCCL_NAMES = {"float": "float32", "double": "float64", "half": "float16"}
_NCCL_NAMES |= {"prod": "product", "avg": "average"}

LauncherOption = Annotated[
    str | None,
    typer.Option(help="What starts the ranks, up to their number, such as 'mpiexec -n'."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
_RANKS_HELP = "How many to start on this host, unless a launcher has set RANK."


@contextmanager
def _errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OSError, CommunicationError) as error:
        print(f"synccl: {error}", file=sys.stderr)
        raise typer.Exit(1 if isinstance(error, CommunicationError) else 2) from None


def _become_ranks(ranks: int, island: str, launcher: str | None) -> None:
    """Return only in a rank. Outside one, start this same command in each."""
    if "RANK" not in os.environ:
        raise typer.Exit(run_here(ranks, island, launcher, sys.argv[1:]))


def _bytes(text: str) -> int:
    """As in nccl-tests, K, M and G are powers of 1024."""
    if re.search(r"[KMG]i?b", text):
        raise ValueError(f"{text!r} is in bits; write a size in bytes, like 64K or 128MB")
    if found := re.fullmatch(r"(\d+) ?([kmg]?)i?b?", text.strip().lower()):
        size = int(found[1]) << 10 * " kmg".index(found[2] or " ")
        if 0 < size <= _MAX_BYTES:
            return size
    raise ValueError(f"{text!r} is not a size from 1 to 16G; write it like 8, 64K or 128M")


@app.command(context_settings={"allow_interspersed_args": False})
def join(
    command: Annotated[list[str], typer.Argument(help="A Python script, or any program.")],
    first_rank: Annotated[int, typer.Option(min=0, help="Of this launcher's processes.")],
    world_size: Annotated[int, typer.Option(help="All launchers' processes together.")],
    rendezvous: Annotated[str, typer.Option(help="A free HOST:PORT on the host of rank 0.")],
) -> None:
    """Under torchrun, mpirun or srun: run a command as a rank of a job that they share."""
    with _errors():
        environment = joined(os.environ, first_rank, world_size, rendezvous)
        command = [sys.executable, *command] if command[0].endswith(".py") else command
        try:
            os.execvpe(command[0], command, environment)
        except OSError as error:
            raise ValueError(f"cannot run {command[0]}: {error.strerror}") from None


@app.command()
def conformance(
    library: Annotated[str, typer.Argument(help="An adapter's name, or a PyTorch backend.")],
    ranks: Annotated[int, typer.Option(min=2, max=64, help=_RANKS_HELP)] = 3,
    launcher: LauncherOption = None,
    timeout: Annotated[float, typer.Option(help="Seconds that one call may take.")] = 60,
) -> None:
    """Check a vendor's adapter. Exits with 1 if it fails."""
    with _errors():
        if library_of(library) != "mpi":  # importing mpi4py would make this process an MPI job
            adapter(library_of(library))
        _become_ranks(ranks, library, launcher)
        os.environ.update(SYNCCL_ALGORITHM="islands", SYNCCL_CHUNK_KB="64")
        with Communicator(island=library, timeout=timeout) as comm:
            if comm.size < 2:
                raise ValueError("conformance takes two ranks or more")
            failed = 0
            for check, problem in conform(comm):
                failed += bool(problem)
                if comm.rank == 0:
                    print(
                        f"FAILED {check}: {problem}" if problem else f"ok     {check}", flush=True
                    )
            if comm.rank == 0:
                verdict = f"fails {failed} checks" if failed else "conforms"
                print(f"{library} {verdict}, on {comm.size} ranks", flush=True)
            comm.barrier()
    raise typer.Exit(bool(failed))


@app.command()
def bench(
    collective: Annotated[Collective, typer.Argument(case_sensitive=False)] = Collective.ALL_REDUCE,
    minbytes: Annotated[str, typer.Option("--minbytes", "-b")] = "8",
    maxbytes: Annotated[str, typer.Option("--maxbytes", "-e")] = "64M",
    stepfactor: Annotated[int, typer.Option("--stepfactor", "-f", min=2)] = 4,
    iters: Annotated[int, typer.Option("--iters", "-n", min=1)] = 20,
    warmup: Annotated[int, typer.Option("--warmup-iters", "-w", min=0)] = 5,
    datatype: Annotated[str, typer.Option("--datatype", "-d")] = "float32",
    op: Annotated[str, typer.Option("--op", "-o")] = "sum",
    island: Annotated[str, typer.Option(envvar="SYNCCL_ISLAND", help="This rank's.")] = "",
    ranks: Annotated[int, typer.Option(min=1, max=64, help=_RANKS_HELP)] = 2,
    launcher: LauncherOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time a collective, with the options and the columns of nccl-tests."""
    with _errors():
        datatype, op = (_NCCL_NAMES.get(name.lower(), name.lower()) for name in (datatype, op))
        if datatype not in TYPES:
            raise ValueError(f"unknown type {datatype!r}; use one of {', '.join(TYPES)}")
        reduction(op, dtype := named_type(datatype))
        sizes, most = [_bytes(minbytes)], _bytes(maxbytes)
        while sizes[-1] * stepfactor <= most:
            sizes.append(sizes[-1] * stepfactor)
        _become_ranks(ranks, island, launcher)
        with Communicator(island=island) as comm:
            rows, printing = [], comm.rank == 0 and not as_json
            if printing:
                print(f"# SynCCL {collective.value} on {comm.size} ranks, measured\n#\n{HEADING}")
            for row in Bench(comm, collective, dtype, op, iters, warmup).rows(sizes):
                rows.append(row)
                if printing:
                    print(row, flush=True)
            timings = [each for row in rows for each in (row.out_of_place, row.in_place) if each]
            wrong = sum(timing.wrong for timing in timings)
            if printing:
                busbw = mean(timing.busbw_bytes_per_second for timing in timings) / 1e9
                print(f"# Out of bounds values : {wrong} {'FAILED' if wrong else 'OK'}")
                print(f"# Avg bus bandwidth    : {busbw:g}\n#")
                if collective is not Collective.ALL_TO_ALL:
                    print(re.sub("(?m)^", "# ", comm.explain(rows[-1].size)))
            elif comm.rank == 0:
                facts = {"version": 1, "collective": collective.value, "ranks": comm.size}
                print(json.dumps(facts | {"rows": list(map(_document, rows))}))
    raise typer.Exit(bool(wrong))


group_by_task(app, TASKS)


def _document(row: Row) -> dict[str, object]:
    return {k: v._asdict() if isinstance(v, Timing) else v for k, v in row._asdict().items()}
