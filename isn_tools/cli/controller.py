"""`isn controller`."""

import logging
import signal
import socket
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from isn_common.options import TlsOption
from isn_controller.defaults import (
    DEFAULT_CONTROLLER,
    DEFAULT_HEADROOM,
    DEFAULT_LEASE_SECONDS,
    DEFAULT_PROBE_RATE,
    DEFAULT_RECONCILE_SECONDS,
    DEFAULT_SWITCH_TIMEOUT_SECONDS,
)
from isn_controller.errors import InputError
from isn_tools.cli.configuration import checking, flag, overridden, read_configuration
from isn_tools.cli.console import HeadroomOption, SnmpOption, StrategyOption, TopologyOption, warn
from isn_tools.cli.durations import duration_option

if TYPE_CHECKING:
    from isn_common.tls import Credentials


class LogFormat(str, Enum):
    TEXT = "text"
    JSON = "json"


_RANGES = {
    "headroom": (0, 0.9),
    "probe_rate": (1, 10_000),
    "lease": (0.5, 3600),
    "reconcile": (0.5, 86_400),
    "switch_timeout": (0.5, 3600),
    "snmp_interval": (0.2, 600),
}
_ADDRESSES = "Where it listens"
_STATE = "State"
_OBSERVING = "Trying it safely"
_OPENFLOW = "OpenFlow switches"


def _switch(help_text: str, panel: str) -> Any:
    """Return an option that also has a --no- form, with which a flag can overrule the file."""
    return typer.Option(help=help_text, rich_help_panel=panel, show_default=False)


def controller(
    context: typer.Context,
    topology: TopologyOption,
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            callback=read_configuration,
            is_eager=True,
            readable=False,
            help="Read these options from YAML, like `lease: 30s`. Flags win.",
        ),
    ] = None,
    listen: Annotated[
        str, typer.Option(help="Where agents connect.", rich_help_panel=_ADDRESSES)
    ] = DEFAULT_CONTROLLER,
    openflow: Annotated[
        str, typer.Option(help="Where switches connect.", rich_help_panel=_ADDRESSES)
    ] = "127.0.0.1:6653",
    http: Annotated[
        str | None,
        typer.Option(
            metavar="[http://]H:P",
            help="Serve a live page, metrics and health checks. http:// is plain despite --tls.",
            rich_help_panel=_ADDRESSES,
        ),
    ] = None,
    state: Annotated[
        str | None,
        typer.Option(
            metavar="FILE|etcd://H:P,…",
            help="Where to keep state; etcd allows standbys. Default: in ~/.local/state/isn.",
            rich_help_panel=_STATE,
        ),
    ] = None,
    tls: TlsOption = None,
    etcd_tls: Annotated[
        str | None,
        typer.Option(
            metavar="FOLDER", help="Like --tls, for reaching etcd.", rich_help_panel=_STATE
        ),
    ] = None,
    insecure: Annotated[
        bool, _switch("Allow listening beyond loopback with no TLS.", _ADDRESSES)
    ] = False,
    snmp: SnmpOption = None,
    snmp_interval: Annotated[
        float | None,
        duration_option("Between readings of a router. Default: 4s; 10s at 65,536 ports."),
    ] = None,
    observe: Annotated[
        bool, _switch("Plan and report, and change nothing anywhere.", _OBSERVING)
    ] = False,
    probe: Annotated[
        bool,
        _switch(
            "With --observe: have hosts probe routers, to find queue pairs' paths.", _OBSERVING
        ),
    ] = False,
    probe_rate: Annotated[
        int, typer.Option(help="The most probes that one router is to answer in a second.")
    ] = DEFAULT_PROBE_RATE,
    headroom: HeadroomOption = DEFAULT_HEADROOM,
    lease: Annotated[
        float, duration_option("How long intents and rates last without renewal.")
    ] = DEFAULT_LEASE_SECONDS,
    reconcile: Annotated[
        float, duration_option("The time between readings of each switch's tables.", _OPENFLOW)
    ] = DEFAULT_RECONCILE_SECONDS,
    switch_timeout: Annotated[
        float,
        duration_option("How long a switch may take to answer before it is dropped.", _OPENFLOW),
    ] = DEFAULT_SWITCH_TIMEOUT_SECONDS,
    hash_seed: Annotated[
        int, typer.Option(help="Varies Open vSwitch's ECMP hash.", rich_help_panel=_OPENFLOW)
    ] = 0,
    standard_groups: Annotated[
        bool, _switch("Use select groups on Open vSwitch too.", _OPENFLOW)
    ] = False,
    take_over: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SWITCH",
            help="Route between NICs here even if other rules already do, across VLANs too. "
            "'*' is every switch.",
            rich_help_panel=_OPENFLOW,
        ),
    ] = None,
    strategy: StrategyOption = None,
    log_format: Annotated[
        LogFormat, typer.Option(case_sensitive=False, help="json: one object a line.")
    ] = LogFormat.TEXT,
) -> None:
    """Run the daemon: program the switches, and plan the flows that agents report."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])  # a reload waits for the start
    from isn_controller import daemon, logs
    from isn_controller.addresses import Address
    from isn_controller.controller import Settings
    from isn_controller.errors import check_range
    from isn_controller.southbound.openflow.driver import ALL_SWITCHES, OpenFlowSettings
    from isn_controller.southbound.snmp.credentials import read_snmp_credentials
    from isn_controller.state.opening import default_path, open_store
    from isn_controller.state.sqlite import MEMORY
    from isn_controller.topology.fabric import Fabric
    from isn_controller.topology.file import load_topology
    from isn_controller.topology.strategy import load_planner
    from isn_tools.client import read_credentials

    for name, (low, high) in _RANGES.items():
        if (value := context.params[name]) is not None:
            with checking(context, name):
                check_range(flag(name), value, low, high)
    with checking(context, "state", "observe"):
        if observe and state:
            raise InputError("--observe writes nothing, so it takes no --state")
    with checking(context, "probe"):
        if probe and not observe:
            raise InputError("--probe goes with --observe; otherwise the controller probes anyway")
    with checking(context, "listen"):
        api_address = Address.parse(listen)
    with checking(context, "openflow"):
        switch_address = Address.parse(openflow)
    with checking(context, "topology"):
        fabric = Fabric(load_topology(topology))
    with checking(context, "tls"):
        credentials = read_credentials(tls)
    with checking(context, "strategy"):
        load_planner(fabric, strategy)
    with checking(context, "snmp"):
        secrets = read_snmp_credentials(snmp) if snmp else None
    if secrets and not any(switch.management for switch in fabric.topology.switches):
        warn(f"--snmp reads no router: no switch of {topology} has a `management` address")
    with checking(context, "take_over"):
        taken = frozenset(
            name if name == ALL_SWITCHES else fabric.switch_named(name) for name in take_over or ()
        )
    may_be_remote = bool(credentials or insecure)
    with checking(context, "listen"):
        api_address.listen("--listen", may_be_remote).close()  # fails now, not after compiling
    with checking(context, "openflow"):
        switch_listener = switch_address.listen("--openflow", may_be_remote)
    with checking(context, "http"):
        web = _listen_for_http(http, credentials, insecure) if http else (None, None)
    if not state:
        passing = observe or not api_address.port
        state = MEMORY if passing else default_path(fabric.topology.name, api_address.port)
    with checking(context, "etcd_tls"):
        etcd_credentials = read_credentials(etcd_tls)
    with checking(context, "state", "etcd_tls"):
        store = open_store(state, etcd_credentials)

    logs.configure(log_format is LogFormat.JSON)
    for line in overridden(context):
        logging.getLogger("isn_controller").info("%s", line)
    settings = Settings(headroom, lease, strategy, observe, probe, probe_rate)
    switches = OpenFlowSettings(hash_seed, standard_groups, reconcile, taken, lease, observe)
    edges = daemon.Edges(api_address, switch_listener, credentials, switch_timeout, *web)
    setup = daemon.Setup(topology, fabric, settings, switches, store, secrets, snmp_interval)
    daemon.run(setup, edges)


def _listen_for_http(
    text: str, tls: "Credentials | None", insecure: bool
) -> "tuple[socket.socket, Credentials | None]":
    from isn_controller.addresses import Address

    scheme, _, place = text.rstrip("/").rpartition("://")
    if scheme not in ("", "http") and not (scheme == "https" and tls):
        raise InputError(f"--http {text!r:.200} must be like 127.0.0.1:9180; https takes --tls")
    tls = None if scheme == "http" else tls
    return Address.parse(place).listen("--http", bool(tls or insecure), "watch"), tls
