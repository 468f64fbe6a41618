"""Count the RoCE packets that leave this network's interfaces, until standard input closes."""

import json
import select
import socket
import struct
import sys
from collections import Counter

ALL_PROTOCOLS, SO_RCVBUFFORCE = 3, 33
#: Ethernet's type; IP's protocol and addresses; UDP's ports and length.
HEADERS = struct.Struct("!12xH9xB2x4s4sHHH")

sock = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ALL_PROTOCOLS))
sock.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 26)
print("listening", flush=True)
sent = Counter()
while sock in select.select([sock, sys.stdin], [], [])[0]:
    frame, (interface, _, direction, *_) = sock.recvfrom(64)
    if direction == socket.PACKET_OUTGOING and len(frame) >= HEADERS.size:
        kind, protocol, src, dst, src_port, dst_port, length = HEADERS.unpack_from(frame)
        is_probe = length == 8
        if (kind, protocol, dst_port) == (0x0800, socket.IPPROTO_UDP, 4791) and not is_probe:
            sent[interface, socket.inet_ntoa(src), socket.inet_ntoa(dst), src_port] += length
print(json.dumps([[*key, size] for key, size in sent.items()]))
