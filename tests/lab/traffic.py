"""Programs that the lab's tests run inside hosts."""

import json
import os
import random
import select
import socket
import sys
import time

from isn_agent.link import AgentLink


def sink():
    """Swallow TCP on port 7000."""
    server = socket.create_server(("", 7000))
    print("listening", flush=True)
    while True:
        with server.accept()[0] as sock:
            while sock.recv(1 << 16):
                pass


def send(src, dst, port, size):
    with socket.create_connection((dst, 7000), 20, (src, int(port))) as sock:
        sock.sendall(bytes(int(size)))
        sock.shutdown(socket.SHUT_WR)
        sock.recv(1)


def spray(dst, count):
    """Send one 500-byte UDP packet from each of many ports."""
    for port in random.Random(0).sample(range(10_000, 30_000), int(count)):
        with socket.socket(type=socket.SOCK_DGRAM) as sock:
            sock.bind(("", port))
            sock.sendto(bytes(458), (dst, 4791))
        time.sleep(0.001)
    time.sleep(0.2)


def hold(intents):
    """Announce intents, print their assignments once none is pending, and keep them till killed."""
    intents, link, settled = json.loads(intents), AgentLink(os.environ["ISN_AGENT"]), {}
    link.send({"intents": intents})
    while sum(a["state"] != "planned" for a in settled.values()) < len(intents):
        assert select.select([link.sock], [], [], 10)[0]
        settled |= {
            a["id"]: a for message in link.receive() for a in message.get("assignments", ())
        }
    print(json.dumps(settled), flush=True)
    time.sleep(600)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
