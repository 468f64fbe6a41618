"""A rank's connection to its agent, which never blocks and may come and go."""

import json
import select
import socket
from contextlib import suppress

from isn_agent.protocol import MAX_LINE_BYTES, VERSION, Message, encode
from isn_agent.settings import agent_path

_GREETING_SECONDS = 0.5


class AgentLink:
    """Every method raises OSError once the agent is gone, stalled or talking nonsense."""

    def __init__(self, path: str) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.setblocking(False)
        try:
            self.sock.connect(path)
        except OSError:
            self.sock.close()
            raise
        self._outgoing = bytearray(encode({"version": VERSION}))
        self._incoming = b""

    def send(self, *messages: Message) -> None:
        """Queue messages, and write as much as the agent will take."""
        self._outgoing += b"".join(map(encode, messages))
        try:
            while self._outgoing:
                del self._outgoing[: self.sock.send(self._outgoing, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            if len(self._outgoing) > 4 * MAX_LINE_BYTES:
                raise OSError("the agent has stopped reading") from None

    def receive(self) -> list[Message]:
        try:
            data = self.sock.recv(1 << 20)
        except BlockingIOError:
            return []
        if not data:
            raise OSError("the agent closed the connection")
        *lines, self._incoming = (self._incoming + data).split(b"\n")
        try:
            return [json.loads(line) for line in lines]
        except ValueError as error:
            raise OSError(f"the agent sent a bad message: {error}") from None


def fabric_nics() -> list[Message]:
    """Return this host's NICs as the controller last described them to the agent, if it has."""
    with suppress(OSError), (link := AgentLink(agent_path())).sock:
        link.send()
        poll = select.poll()
        poll.register(link.sock, select.POLLIN)
        poll.poll(_GREETING_SECONDS * 1000)
        return [nic for message in link.receive() for nic in message.get("nics", ())]
    return []
