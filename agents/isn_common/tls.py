"""A folder of certificates, as agents, tools and the controller all read it."""

import ssl
from pathlib import Path
from typing import NamedTuple

FILES = ("ca.pem", "cert.pem", "key.pem")


class Credentials(NamedTuple):
    folder: Path
    ca: bytes
    cert: bytes
    key: bytes

    @classmethod
    def read(cls, folder: str) -> "Credentials":
        """Raise ValueError with the cause, which gRPC would only hint at."""
        try:
            credentials = cls(Path(folder), *(Path(folder, name).read_bytes() for name in FILES))
            credentials.context(server=False)
        except ssl.SSLError as error:
            raise ValueError(
                f"{folder}: ca.pem and cert.pem must be certificates, and key.pem the key of "
                f"cert.pem, with no password ({error.reason or 'not PEM'})"
            ) from None
        except OSError as error:
            raise ValueError(
                f"{error.filename}: {error.strerror}; --tls takes a folder with {', '.join(FILES)}"
            ) from None
        return credentials

    def context(self, server: bool) -> ssl.SSLContext:
        ca, cert, key = (self.folder / name for name in FILES)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(ca)
        context.load_cert_chain(cert, key, password="")
        return context
