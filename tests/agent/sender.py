"""A program that knows nothing of ISN. It sends flat out, and prints its sockets' caps on request.

Each argument is SOURCE>DESTINATION:PORT, with any of: ,mapped ,chatter ,cap=BYTES_A_SECOND
,device=NAME ,mark=NUMBER
"""

import ctypes
import json
import os
import socket
import struct
import sys
import threading
import time

MAX_PACING_RATE = 47
sending = threading.Event()


def connect(spec):
    ends, *flags = spec.split(",")
    source, (host, port) = ends.split(">")[0], ends.split(">")[1].split(":")
    prefix = "::ffff:" * ("mapped" in flags)
    sock = socket.socket(socket.AF_INET6 if prefix else socket.AF_INET)
    sock.setsockopt(socket.SOL_TCP, socket.TCP_MAXSEG, 1460)
    for name, _, value in (flag.partition("=") for flag in flags):
        if name == "device":
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, value.encode())
        elif name == "mark":
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, int(value))
    sock.bind((prefix + source, 0))
    sock.connect((prefix + host, int(port)))
    for flag in flags:
        if flag.startswith("cap="):
            sock.setsockopt(socket.SOL_SOCKET, MAX_PACING_RATE, struct.pack("Q", int(flag[4:])))
    threading.Thread(target=send, args=(sock, "chatter" in flags), daemon=True).start()
    return sock


def send(sock, chatter):
    while sending.wait():
        sock.sendall(bytes(200 if chatter else 1 << 16))
        time.sleep(0.005 * chatter)


def cap(sock):
    (rate,) = struct.unpack("Q", sock.getsockopt(socket.SOL_SOCKET, MAX_PACING_RATE, 8))
    return None if rate == 2**64 - 1 else round(rate * 8e-6)


if os.environ.get("UNDUMPABLE"):
    ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)
sending.set()
socks = [connect(spec) for spec in sys.argv[1:]]
for line in sys.stdin:
    if line == "pause\n":
        sending.clear()
    elif line == "resume\n":
        sending.set()
    elif line.startswith("cap="):
        socks[0].setsockopt(socket.SOL_SOCKET, MAX_PACING_RATE, struct.pack("Q", int(line[4:])))
    elif line == "announce\n":
        import isn_agent

        client = isn_agent.Client("announced")
        client.announce(socks[0])
    elif line == "close\n":
        client.close()
    state = {"caps": list(map(cap, socks)), "pid": os.getpid(), "parent": os.getppid()}
    print(json.dumps(state), flush=True)
os._exit(0)
