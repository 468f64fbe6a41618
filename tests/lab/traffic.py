"""Programs that the lab's tests run inside hosts."""

import itertools
import json
import os
import random
import select
import socket
import sys
import time
from contextlib import suppress

from isn_agent.client.link import AgentLink

RING_BYTES = 800_000


def sink():
    """Swallow TCP on port 7000."""
    server = socket.create_server(("", 7000), reuse_port=True)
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


def gather(size):
    """Send from every other rank to rank 0, one at a time, so that nothing is sent twice."""
    others = int(os.environ["WORLD_SIZE"]) - 1
    master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if os.environ["RANK"] == "0":
        server, total = socket.create_server(master), 0
        for _ in range(others):
            with server.accept()[0] as sock:
                sock.sendall(b"!")
                total += len(sock.makefile("rb").read())
        print(f"{total} bytes from {others} ranks")
        return
    while (sock := socket.socket()).connect_ex(master):
        time.sleep(0.05)
    sock.recv(1)
    sock.sendall(bytes(int(size)))


def spray(dst, count):
    """Send one 500-byte UDP packet from each of many ports."""
    for port in random.Random(0).sample(range(10_000, 30_000), int(count)):
        with socket.socket(type=socket.SOCK_DGRAM) as sock:
            sock.bind(("", port))
            sock.sendto(bytes(458), (dst, 4791))
        time.sleep(0.001)
    time.sleep(0.2)


def roce(dst, *ports):
    """Send 12 kB to UDP 4791 from each port, which is more than all the ICMP that returns."""
    for port in ports:
        with socket.socket(type=socket.SOCK_DGRAM) as sock:
            sock.bind(("", int(port)))
            for _ in range(3):
                sock.sendto(bytes(4000), (dst, 4791))
        time.sleep(0.015)
    time.sleep(0.1)


def squat(near):
    """Hold four in five of the ports around one."""
    socks = []
    for port in range(int(near) - 400, min(int(near) + 400, 65536)):
        socks.append(socket.socket())
        with suppress(OSError):
            socks[-1].bind(("10.0.1.1", port if port % 5 else 0))
    print("holding", flush=True)
    time.sleep(600)


def rank(number):
    """All-reduce with one other rank till killed, or till a sum is wrong."""
    import numpy as np

    import synccl

    sys.stderr = None  # the other rank is killed too
    with synccl.Communicator(int(number), 2, "10.0.1.1:29500") as comm:
        for turn in itertools.count():
            total = comm.all_reduce(np.arange(50_000) + turn)
            assert (total == 2 * (np.arange(50_000) + turn)).all()


def ring(number):
    """All-reduce among the lab's eight hosts till killed. Print when each round ends."""
    import numpy as np

    os.environ.update(SYNCCL_RING="rank", ISN_JOB="ring")
    import synccl

    with synccl.Communicator(int(number), 8, "10.0.1.1:29501") as comm:
        sys.stderr = None  # the other ranks are killed too
        for turn in itertools.count():
            values = np.arange(RING_BYTES // 4, dtype=np.int32) + turn
            if (comm.all_reduce(values.copy()) != 8 * values).any():
                print("wrong sum", flush=True)
            elif comm.rank == 0:
                print(time.monotonic(), flush=True)


def tick(dst, port, dst_port):
    """Send a numbered packet each millisecond, and take the other end's, until stdin closes.

    Then print the time and the number of each that came, bar the first few, which need ARP.
    """
    sock, arrivals = socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK), []
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
    sock.bind(("", int(port)))
    for number in itertools.count():
        sock.sendto(b"%d" % number, (dst, int(dst_port)))
        with suppress(BlockingIOError):
            while data := sock.recv(64):
                arrivals.append((time.monotonic(), int(data)))
                if len(arrivals) == 50:
                    print("flowing", flush=True)
        if select.select([sys.stdin], [], [], 0.001 - time.monotonic() % 0.001)[0]:
            print(json.dumps(arrivals[50:]))
            return


def blast(dst, rate_bps):
    """Send UDP that nobody has announced."""
    sock, began = socket.socket(type=socket.SOCK_DGRAM), time.monotonic()
    for count in itertools.count():
        sock.sendto(bytes(3958), (dst, 9))
        time.sleep(max(0, began + count * 32_000 / float(rate_bps) - time.monotonic()))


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
