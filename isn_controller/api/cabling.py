"""What LLDP has shown, as the API's messages."""

from isn.v1 import cabling_pb2
from isn_controller.seat import Seat


def write_neighbours(
    request: cabling_pb2.ListNeighboursRequest, seat: Seat
) -> cabling_pb2.ListNeighboursResponse:
    return cabling_pb2.ListNeighboursResponse()
