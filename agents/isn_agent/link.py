"""A rank's connection to its agent, which never blocks and may come and go."""

import json
import socket

from isn_agent.protocol import MAX_LINE_BYTES, VERSION, Message, encode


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
