"""`isn accept`."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from isn_common.options import ControllerOption, TlsOption
from isn_controller.defaults import DEFAULT_CONTROLLER
from isn_controller.errors import InputError
from isn_controller.textfile import check_writable
from isn_controller.topology.units import parse_duration, parse_share
from isn_tools.cli.console import JsonOption, connect, print_json
from isn_tools.cli.durations import duration_option
from isn_tools.cli.terminal import err, out

_LIMITS = "Limits"


def _limit(text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(help=text, rich_help_panel=_LIMITS)
    return option


def accept(
    hosts: Annotated[
        str | None, typer.Option(help="Test only these, with commas. Default: all.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Test even while jobs run.")] = False,
    max_loss: Annotated[str, _limit("Of a path's small packets.")] = "0.1%",
    max_latency: Annotated[str, _limit("A path's 99th percentile round trip.")] = "20ms",
    min_bandwidth: Annotated[str, _limit("Of a path's rate.")] = "90%",
    min_throughput: Annotated[str, _limit("Of the planned bisection and all-reduce.")] = "80%",
    mtu: Annotated[int | None, _limit("Default: that of most NICs.")] = None,
    seconds: Annotated[float, duration_option("The length of a round.")] = 2.0,
    packets: Annotated[int, typer.Option(help="Small packets on each path.")] = 1000,
    streams: Annotated[
        int | None, typer.Option(help="Connections on each path. Default: one for each 10Gbps.")
    ] = None,
    rdma: Annotated[
        bool | None,
        typer.Option(help="Test bandwidth by perftest. Default: if all NICs have RoCE."),
    ] = None,
    traffic_class: Annotated[
        int | None,
        typer.Option(help="For RDMA, as NCCL_IB_TC. Default: that of the last job, or 0."),
    ] = None,
    port: Annotated[int, typer.Option(help="Where agents listen during the test.")] = 19515,
    report: Annotated[Path | None, typer.Option(metavar="HTML", help="Write a report.")] = None,
    junit: Annotated[Path | None, typer.Option(metavar="XML", help="Write JUnit XML.")] = None,
    controller: ControllerOption = DEFAULT_CONTROLLER,
    tls: TlsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Test every link of the fabric through its agents, and name the faulty ones."""
    from isn_controller.errors import check_range
    from isn_tools.accept.criteria import Criteria

    check_range("--seconds", seconds, 0.2, 60)
    check_range("--packets", packets, 10, 100_000)
    check_range("--port", port, 1024, 65535)
    for flag, value, low, high in (
        ("--streams", streams, 1, 64),
        ("--mtu", mtu, 576, 65535),
        ("--traffic-class", traffic_class, 0, 255),
    ):
        if value is not None:
            check_range(flag, value, low, high)
    names = (hosts or "").replace(",", " ").split()
    if hosts is not None and not names:
        raise InputError("--hosts is empty; leave it out to test all hosts")
    criteria = Criteria(
        *(seconds, packets, port, streams or 0, mtu or 0),
        max_loss=_read("--max-loss", parse_share, max_loss),
        max_p99_seconds=_read("--max-latency", parse_duration, max_latency),
        min_bandwidth=_read("--min-bandwidth", parse_share, min_bandwidth),
        min_throughput=_read("--min-throughput", parse_share, min_throughput),
        rdma=rdma,
        traffic_class=traffic_class,
    )
    for path in filter(None, (report, junit)):
        check_writable(path)

    from isn_tools.accept.session import opened

    with opened(connect(controller, tls), force) as session:
        from isn_tools.accept import reporting
        from isn_tools.accept.runner import Acceptance

        result = Acceptance(session, criteria, names).run(lambda step: err.print(f"testing {step}"))
    if as_json:
        print_json(asdict(result))
    else:
        reporting.print_result(result, out)
    if report:
        reporting.write_html(report, result, session.fabric)
    if junit:
        reporting.write_junit(junit, result)
    raise typer.Exit(0 if result.passed else 1)


def _read(flag: str, parse: Callable[[str], float], text: str) -> float:
    try:
        return parse(text)
    except InputError as error:
        raise InputError(f"{flag} {error}") from None
