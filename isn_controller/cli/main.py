"""The `isn` command. Subcommands import their heavy parts late, so that each starts quickly."""

from isn_controller.cli import (
    accept,
    controller,
    energy,
    explain,
    flows,
    links,
    orders,
    place,
    plan,
    profile,
    standing,
    status,
    topology,
)
from isn_controller.cli.console import new_app, run_app

app = new_app("ISN gives the flows of AI training conflict-free paths and pacing rates.")
app.command("controller")(controller.controller)
app.command("plan")(plan.plan)
app.command("place")(place.place)
app.command("submit")(standing.submit)
app.command("withdraw")(standing.withdraw)
app.command("status")(status.status)
app.command("explain")(explain.explain)
app.command("profile")(profile.profile)
app.command("flows")(flows.flows)
app.command("links")(links.links)
for command in (orders.drain, orders.undrain, orders.disable, orders.enable, orders.reload):
    app.command()(command)
app.command("accept")(accept.accept)
app.command("energy")(energy.energy)
app.add_typer(topology.app, name="topology")


def main() -> None:
    run_app(app)
