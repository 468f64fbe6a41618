"""`isn explain`."""

from textwrap import fill
from typing import Annotated, Any

import typer

from isn_common.options import ControllerOption, TlsOption
from isn_controller.defaults import (
    DEFAULT_CONTROLLER,
    DEFAULT_EXPLAIN_SECONDS,
    MAX_EXPLAIN_SECONDS,
)
from isn_controller.errors import InputError, counted, plain, rounded
from isn_controller.topology.units import format_rate
from isn_tools.cli.console import JsonOption, connect, print_json
from isn_tools.cli.durations import duration_option
from isn_tools.cli.terminal import out

_MOST_FINDINGS = 5


def explain(
    job: Annotated[str, typer.Argument(help="A running job, or a RoCE job that has just ended.")],
    seconds: Annotated[
        float,
        duration_option(f"How far to look back: a few steps, from 2 to {MAX_EXPLAIN_SECONDS:g} s."),
    ] = DEFAULT_EXPLAIN_SECONDS,
    controller: ControllerOption = DEFAULT_CONTROLLER,
    tls: TlsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say why a job is slow, and whether the network is at fault."""
    if not 2 <= seconds <= MAX_EXPLAIN_SECONDS:
        raise InputError(f"--seconds is {seconds:g}; it must be from 2 to {MAX_EXPLAIN_SECONDS:g}")
    answer = connect(controller, tls).explain(job, seconds)
    if as_json:
        print_json(answer)
        return
    _say(f"{answer['job']}: {answer['summary']}", style="bold")
    if answer["measured_flows"]:
        flows = f"{answer['measured_flows']:,} of {counted(answer['flows'], 'flow')}"
        sent = []
        if answer["sent_pps"] is not None:
            sent.append(f"{rounded(answer['sent_pps'])} RoCE packets a second")
        if answer["sent_bps"] is not None:
            sent.append(format_rate(round(answer["sent_bps"])))
        rates = " and ".join(sent)
        _say(f"Measured over {answer['seconds']:.0f} s: {flows}, sending {rates} in all.")
    if answer["probes"]:
        _say(f"Its links were tested with {counted(answer['probes'], 'probe')}.")
    _findings("Causes", answer["causes"])
    _findings("Also seen, and not shown to slow it much", answer["notes"])
    out.print("\nNot seen")
    for text in answer["unseen"]:
        _say(text, "- ")


def _findings(title: str, findings: list[dict[str, Any]]) -> None:
    if findings:
        out.print(f"\n{title}")
    advised = {""}
    for finding in findings[:_MOST_FINDINGS]:
        cost = f" Cost: about {finding['cost']:.0%} of the time." if finding["cost"] else ""
        _say(finding["text"] + cost, "- ")
        if finding["advice"] not in advised:
            advised.add(finding["advice"])
            _say(finding["advice"], "  ")
    if more := len(findings[_MOST_FINDINGS:]):
        out.print(f"  and {more} more; see --json")


def _say(text: str, lead: str = "", style: str = "") -> None:
    indents = {"initial_indent": lead, "subsequent_indent": " " * len(lead)}
    whole = {"break_long_words": False, "break_on_hyphens": False}
    lines = fill(plain(text), min(out.width, 100), **indents, **whole)  # type: ignore[arg-type]
    out.print(lines, style=style, soft_wrap=True)
