"""How a communication library tells ISN of its flows.

python examples/announce.py SRC DST   # two NICs' addresses, with a TCP sink on DST's port 7000
"""

import socket
import sys

from isn_agent import Client

src, dst = sys.argv[1:]
with Client(job="example") as isn:
    # A connection that exists is pinned and paced.
    with socket.create_connection((dst, 7000), source_address=(src, 0)) as sock:
        isn.announce(sock, size_bytes=4_000_000)
        sock.sendall(bytes(4_000_000))
    # One that is yet to be made is steered. An RDMA library would set the flow label instead.
    route = isn.steer(src, dst, 4791)
    route.wait()
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind((src, route.src_port))  # 0, for any port, if ISN is absent
        sock.sendto(b"hello", (dst, 4791))
    print(f"port {route.src_port}, flow label {route.flow_label:#x}, by {' '.join(route.path)}")
