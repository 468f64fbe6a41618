"""A result as text, as a page, and as JUnit XML."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from isn_controller.drawing import colours
from isn_controller.drawing.drawing import draw
from isn_controller.drawing.page import write_page
from isn_controller.errors import InputError, counted, plain
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.units import format_rate
from isn_tools.accept.result import FAILED, PASSED, SKIPPED, Result

_STYLES = {PASSED: "green", FAILED: "bold red", SKIPPED: "yellow"}
_MOST_LINES = 50


def verdict(result: Result) -> str:
    found = "passed" if result.passed else f"failed, with {counted(len(result.faults), 'fault')}"
    took = f"{counted(result.rounds, 'round')} in {result.seconds:.0f} s"
    return f"{result.environment['topology']['name']} {found} ({took})."


def print_result(result: Result, out: Console) -> None:
    table = Table("check", "result", "measured", "required", box=None, pad_edge=False)
    for name, check in result.checks.items():
        table.add_row(
            name, Text(check.status, _STYLES[check.status]), check.measured, check.required
        )
    out.print(table)
    untested = [f"{' - '.join(link['endpoints'])}: {link['reason']}" for link in result.untested]
    faults = [f"{fault} ({fault.check})" for fault in result.faults]
    parts = {"Faults": faults, "Not tested": untested, "Notes": result.notes}
    for title, lines in parts.items():
        if lines:
            out.print(f"\n{title}", style="bold")
        for line in lines[:_MOST_LINES]:
            out.print(f"  {plain(line)}", soft_wrap=True)
        if len(lines) > _MOST_LINES:
            out.print(f"  and {len(lines) - _MOST_LINES:,} more, which --json and --report list")
    out.print(f"\n{plain(verdict(result))} {result.scope}", soft_wrap=True)


def write_html(path: Path, result: Result, fabric: Fabric) -> None:
    link_at = fabric.link_from
    share = np.zeros(len(link_at))
    for pair in result.pairs:
        links = [link_at[port] for port in pair["path"]]
        share[links] = np.maximum(share[links], pair["payload_bps"] / pair["expected_bps"])
    faults = {
        link_at[end]: colours.Fault(fault.symptom, colours.FAILED)
        for fault in result.faults
        for ends in fault.links
        for end in ends
    }
    write_page(
        path,
        __package__,
        "acceptance.html",
        result=result,
        verdict=verdict(result),
        drawing=draw(fabric, np.minimum(share, 1), faults),
        kinds={"at fault": colours.FAILED},
        rate=format_rate,
    )


def write_junit(path: Path, result: Result) -> None:
    statuses = [check.status for check in result.checks.values()]
    counts = {"tests": len(statuses), "failures": statuses.count(FAILED), "errors": 0}
    counts["skipped"] = statuses.count(SKIPPED)
    suite = ElementTree.SubElement(
        root := ElementTree.Element("testsuites"),
        "testsuite",
        {key: str(count) for key, count in counts.items()},
        name=plain(f"isn accept: {result.environment['topology']['name']}"),
        timestamp=result.started,
        time=str(result.seconds),
    )
    for name, check in result.checks.items():
        case = ElementTree.SubElement(suite, "testcase", name=name, classname="isn.accept")
        if faults := [plain(str(fault)) for fault in result.faults if fault.check == name]:
            ElementTree.SubElement(case, "failure", message=faults[0]).text = "\n".join(faults)
        elif check.status == SKIPPED:
            ElementTree.SubElement(case, "skipped", message=check.measured)
        ElementTree.SubElement(case, "system-out").text = check.measured
    ElementTree.SubElement(suite, "system-out").text = result.scope
    ElementTree.indent(root)
    try:
        ElementTree.ElementTree(root).write(path, "utf-8", xml_declaration=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
