"""`isn controller`."""

import logging
from typing import Annotated

import typer

from isn_controller.cli.console import HeadroomOption, StrategyOption, TopologyOption
from isn_controller.defaults import DEFAULT_CONTROLLER, DEFAULT_HEADROOM, DEFAULT_LEASE_SECONDS


def controller(
    topology: TopologyOption,
    listen: Annotated[str, typer.Option(help="Where agents connect.")] = DEFAULT_CONTROLLER,
    openflow: Annotated[str, typer.Option(help="Where switches connect.")] = "127.0.0.1:6653",
    headroom: HeadroomOption = DEFAULT_HEADROOM,
    lease: Annotated[
        float, typer.Option(help="Seconds that intents and rates last without renewal.")
    ] = DEFAULT_LEASE_SECONDS,
    hash_seed: Annotated[int, typer.Option(help="Varies Open vSwitch's ECMP hash.")] = 0,
    standard_groups: Annotated[
        bool, typer.Option("--standard-groups", help="Use select groups on Open vSwitch too.")
    ] = False,
    strategy: StrategyOption = None,
) -> None:
    """Run the daemon: program the switches, and plan the flows that agents report."""
    from isn_controller import daemon
    from isn_controller.control.controller import Controller, Settings
    from isn_controller.control.intents import check_range
    from isn_controller.fabric.fabric import Fabric
    from isn_controller.fabric.file import load_topology

    check_range("--headroom", headroom, 0, 0.9)
    check_range("--lease", lease, 0.5, 3600)
    addresses = daemon.Address.parse(listen), daemon.Address.parse(openflow)
    fabric = Fabric(load_topology(topology))
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("isn_controller").setLevel(logging.INFO)
    settings = Settings(headroom, lease, hash_seed, standard_groups, strategy)
    daemon.run(Controller(fabric, settings), *addresses)
