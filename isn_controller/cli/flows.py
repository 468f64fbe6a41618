"""`isn flows`."""

from rich.table import Table

from isn_controller.cli.console import (
    ControllerOption,
    JsonOption,
    TlsOption,
    connect,
    out,
    print_json,
)
from isn_controller.defaults import DEFAULT_CONTROLLER
from isn_controller.fabric.units import format_rate


def flows(
    controller: ControllerOption = DEFAULT_CONTROLLER,
    tls: TlsOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the flows that a running controller holds."""
    rows = connect(controller, tls).flows()
    if as_json:
        print_json({"flows": rows})
        return
    if not rows:
        out.print("No flows.")
        return
    table = Table("job", "src", "dst", "state", "rate", "path", box=None)
    for row in rows:
        rate = format_rate(row["rate_bps"]) + (" paced" if row["paced"] else "")
        path = " ".join(row["path"][1:-1]) if row["path"] else row["reason"]
        if row["stripes"]:
            path = "\n".join(
                f"{' '.join(s['path'][1:-1])} ({s['share']:.0%})" for s in row["stripes"]
            )
        if row["path"] and row["reason"]:
            path += f" ({row['reason']})"
        state = row["state"].replace("_", " ")
        if row["state"] == "confirmed":
            state = {"pin": "pinned", "steer": "steered"}.get(row["mechanism"], state)
        table.add_row(
            row["job"], row["src"], row["dst"], state, "idle" if row["idle"] else rate, path
        )
    out.print(table)
