"""`isn topology discover`."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from isn_common.options import ControllerOption, TlsOption
from isn_controller.addresses import Address
from isn_controller.defaults import DEFAULT_CONTROLLER
from isn_controller.errors import InputError, UnavailableError, check_range
from isn_tools.cli.cabling import OBSERVING
from isn_tools.cli.console import SnmpOption, connect
from isn_tools.cli.durations import duration_option
from isn_tools.cli.importing import (
    HostsOption,
    IgnoreOption,
    SubnetOption,
    print_topology,
    read_choices,
)
from isn_tools.cli.terminal import err

if TYPE_CHECKING:
    from isn_controller.southbound.neighbours import SeenSwitch

_DEFAULT_SECONDS = 40.0


def discover(
    routers: Annotated[
        list[str] | None,
        typer.Option(metavar="ADDRESS,…", help="Read these routers by SNMP, and no others."),
    ] = None,
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="NETWORK", help="Also read their neighbours that are managed here."),
    ] = None,
    snmp: SnmpOption = None,
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="H:P", help="With --routers: hear agents here, and ask no controller."
        ),
    ] = None,
    openflow: Annotated[
        str | None,
        typer.Option(metavar="H:P", help="Listen here for switches, and ask no controller."),
    ] = None,
    seconds: Annotated[
        float | None, duration_option("The longest to listen for switches or agents. Default: 40s.")
    ] = None,
    switches: Annotated[
        int | None, typer.Option(min=1, help="With --openflow: how many switches to wait for.")
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Allow listening beyond loopback with no TLS.")
    ] = False,
    rate: Annotated[
        str | None, typer.Option(help="Of all links, in place of what the ports report.")
    ] = None,
    uplink_rate: Annotated[
        str | None, typer.Option(help="Of links between switches, if not --rate.")
    ] = None,
    subnet: SubnetOption = "10.0.0.0/8",
    hosts: HostsOption = None,
    ignore: IgnoreOption = None,
    controller: ControllerOption = DEFAULT_CONTROLLER,
    tls: TlsOption = None,
) -> None:
    """Print the topology that LLDP shows, from routers, switches or a running controller."""
    from isn_tools.importers import discovery
    from isn_tools.importers.routers import RoutedFabric

    choices = read_choices(subnet, rate, uplink_rate or rate, hosts, ignore, dpids=False)
    if openflow and routers:
        raise InputError("give --openflow or --routers, not both")
    if (allow or listen) and not routers:
        raise InputError("--allow and --listen go with --routers")
    if (switches and not openflow) or (
        (seconds is not None or insecure) and not (openflow or listen)
    ):
        raise InputError(
            "--seconds, --switches and --insecure go with --openflow, and all but --switches with "
            "--listen too"
        )
    seconds = _DEFAULT_SECONDS if seconds is None else seconds
    check_range("--seconds", seconds, 1, 3600)
    if routers:
        from isn_tools.cli import discovering_routers as routed
        from isn_tools.client import read_credentials

        credentials = read_credentials(tls)
        if address := Address.parse(listen) if listen else None:
            address.listen("--listen", bool(credentials or insecure), "misdescribe").close()
        found_routers, notes = routed.read_routers(routers, allow or [], snmp)
        if address:
            reports = routed.hear_agents(found_routers, address, credentials, seconds)
        else:
            reports, more = routed.ask_controller(controller, tls)
            notes += more
        make = RoutedFabric(found_routers, reports).topology
    else:
        if openflow:
            seen, notes = _listen(openflow, seconds, switches, tls, insecure)
        else:
            seen, notes = _ask(controller, tls)
        make = partial(discovery.discover, seen)
    try:
        topology, found = make(choices)
    except UnavailableError as error:
        raise UnavailableError("\n".join([str(error), *notes])) from None
    print_topology(topology, notes + found, "note")


def _listen(
    openflow: str, seconds: float, expected: int | None, tls: str | None, insecure: bool
) -> tuple[list["SeenSwitch"], list[str]]:
    from isn_common.descriptors import allow_more_descriptors
    from isn_controller.southbound.openflow.survey import Survey
    from isn_tools.client import read_credentials

    credentials = read_credentials(tls)
    sock = Address.parse(openflow).listen("--openflow", bool(credentials or insecure))
    address = Address(*sock.getsockname()[:2])
    allow_more_descriptors()
    survey = Survey(sock, credentials and credentials.context(server=True))
    err.print(f"listening for switches on {address}, for up to {seconds:g} s", soft_wrap=True)
    seen, notes = survey.run(seconds, expected), list(survey.notes)
    if not seen:
        target = f"{'ssl' if credentials else 'tcp'}:{address}"
        cause = f"no switch connected to {address}; add {target} to their controllers"
        raise UnavailableError("\n".join([cause, *notes]))
    if expected and len(seen) < expected:
        notes.append(f"only {len(seen)} of {expected} switches connected")
    return seen, notes


def _ask(controller: str, tls: str | None) -> tuple[list["SeenSwitch"], list[str]]:
    from isn_controller.southbound.neighbours import Neighbour, SeenPort, SeenSwitch

    try:
        reply = connect(controller, tls).call("ListNeighbours")
    except UnavailableError as error:
        hint = (
            "With no topology file yet, give --routers, or listen for switches with --openflow H:P"
        )
        raise UnavailableError(f"{error}\n{hint}") from None

    def neighbour(message: Any) -> Neighbour:
        found = Neighbour._make(getattr(message, name) for name in Neighbour._fields)
        return found if message.HasField("dpid") else found._replace(dpid=None)

    def port(message: Any) -> SeenPort:
        neighbours = list(map(neighbour, message.neighbours))
        return SeenPort(message.name, message.up, message.speed_bps, message.rate_bps, neighbours)

    seen = [
        SeenSwitch(s.name, s.dpid, s.connected, list(map(port, s.ports))) for s in reply.switches
    ]
    if any(not switch.HasField("dpid") for switch in reply.switches):
        raise InputError(
            "this fabric has routers, whose addresses only they can tell; give --routers and --snmp"
        )
    if not any(switch.connected for switch in seen):
        raise UnavailableError("no switch is connected to the controller, so LLDP shows nothing")
    return seen, [OBSERVING] * reply.observing
