"""What LLDP has shown, as the API's messages."""

from isn.v1 import cabling_pb2 as pb
from isn_controller.controller import Controller
from isn_controller.southbound.driver import Cabling
from isn_controller.southbound.neighbours import SeenPort


def write_neighbours(
    request: pb.ListNeighboursRequest, controller: Controller
) -> pb.ListNeighboursResponse:
    topology = controller.fabric.topology
    connected = {each.switch for each in controller.driver.status(0) if each.connected}
    connected |= {each.switch for each in controller.routers() if not each.failure}
    cabling = controller.cabling
    heads = controller.network.cabled.graph.head.tolist()
    watched = {link ^ 1 for link, switch in enumerate(heads) if switch in connected}
    return pb.ListNeighboursResponse(
        topology=topology.name,
        observing=controller.settings.observe and bool(controller.driver.programmed.any()),
        cables=(
            _cable(controller, cabling, cable, watched) for cable in range(len(topology.links))
        ),
        switches=(
            pb.SwitchPorts(name=name, dpid=dpid, connected=connected, ports=map(_port, ports))
            for name, dpid, connected, ports in cabling.seen()
        ),
    )


def _cable(
    controller: Controller, cabling: Cabling, cable: int, watched: set[int]
) -> pb.CableCheck:
    network = controller.network
    links = 2 * cable, 2 * cable + 1
    check = pb.CableCheck(endpoints=[network.fabric.port_names[link] for link in links])
    if cable in cabling.confirmed:
        check.state = "confirmed"
        return check
    for state, found in (("miswired", cabling.miswired), ("unmatched", cabling.unmatched)):
        if any(link in found for link in links):
            check.state = state
            check.leads_to.extend(found.get(link, "") for link in links)
            return check
    if network.health.is_down(cable) or network.fabric.topology.links[cable].down:
        check.state = "down"
    else:
        check.state = "unseen" if watched.isdisjoint(links) else "unheard"
    return check


def _port(port: SeenPort) -> pb.SwitchPort:
    neighbours = [pb.Neighbour(**neighbour._asdict()) for neighbour in port.neighbours]
    fields = port._asdict()
    fields["neighbours"] = neighbours
    return pb.SwitchPort(**fields)
