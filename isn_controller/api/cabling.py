"""What LLDP has shown, as the API's messages."""

from isn.v1 import cabling_pb2 as pb
from isn_controller.routing.network import Network
from isn_controller.southbound.neighbours import SeenPort
from isn_controller.state.leadership import Leadership


def write_neighbours(
    request: pb.ListNeighboursRequest, leadership: Leadership
) -> pb.ListNeighboursResponse:
    network = leadership.leading().network
    topology = network.fabric.topology
    watched = {link for switch in network.switches.values() if switch.sync for link in switch.links}
    return pb.ListNeighboursResponse(
        topology=topology.name,
        observing=leadership.settings.observe,
        cables=(_cable(network, cable, watched) for cable in range(len(topology.links))),
        switches=(
            pb.SwitchPorts(name=name, dpid=dpid, connected=connected, ports=map(_port, ports))
            for name, dpid, connected, ports in network.cabling.seen()
        ),
    )


def _cable(network: Network, cable: int, watched: set[int]) -> pb.CableCheck:
    cabling, links = network.cabling, (2 * cable, 2 * cable + 1)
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
