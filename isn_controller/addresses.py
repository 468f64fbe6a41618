"""Where the daemon listens."""

import socket
from ipaddress import ip_address
from typing import NamedTuple

from isn_controller.errors import InputError


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.rpartition(":")
        if not port.isdecimal() or int(port) > 65535:
            raise InputError(f"{text!r} is not an address; write it like 127.0.0.1:6653")
        return cls(host.strip("[]") or "127.0.0.1", int(port))

    def listen(self, flag: str, may_be_remote: bool, risk: str = "steer") -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            found = socket.getaddrinfo(self.host, self.port, family)
            if not may_be_remote and not all(ip_address(at[4][0]).is_loopback for at in found):
                raise InputError(
                    f"{flag} {self} reaches beyond this machine, where anyone could then {risk} "
                    "the fabric; give --tls FOLDER, or --insecure if that network is trusted"
                )
            return socket.create_server(self, family=family, backlog=1024)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", error)
            raise InputError(f"cannot listen on {self}: {cause}; change {flag}") from None
