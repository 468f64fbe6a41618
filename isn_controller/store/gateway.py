"""etcd's version 3 API, through the JSON gateway that every member serves."""

import json
import re
import ssl
from base64 import b64decode, b64encode
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any

from isn_controller.errors import InputError
from isn_controller.store.interface import StoreError

SCHEME = "etcd://"
_MEMBER = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+)(?::(\d{1,5}))?")


class Gateway:
    """Keys are relative to the URL's path. Any thread may call."""

    def __init__(self, url: str, tls: ssl.SSLContext | None) -> None:
        members, _, path = url[len(SCHEME) :].partition("/")
        found = [_MEMBER.fullmatch(member.strip()) for member in members.split(",")]
        self._members = [(m[1].strip("[]"), int(m[2] or 2379)) for m in found if m]
        if len(self._members) < len(found) or any(port > 65535 for _, port in self._members):
            raise InputError("write --state like etcd://host1:2379,host2:2379/prefix")
        self.prefix, self._tls, self._first = f"/{path.strip('/') or 'isn'}/".encode(), tls, 0

    def key(self, name: str) -> str:
        return b64encode(self.prefix + name.encode()).decode()

    def name(self, entry: dict[str, Any]) -> str:
        return b64decode(entry["key"]).removeprefix(self.prefix).decode()

    def put(self, name: str, value: bytes, **fields: object) -> dict[str, Any]:
        return {
            "request_put": {"key": self.key(name), "value": b64encode(value).decode(), **fields}
        }

    def get(self, name: str, timeout: float) -> dict[str, Any]:
        """Return a key's entry, which is empty if there is none."""
        return dict(self.call("kv/range", timeout, key=self.key(name)).get("kvs", [{}])[0])

    def transact(
        self, name: str, revision: object, operations: list[dict[str, Any]], timeout: float
    ) -> dict[str, Any] | None:
        """Do these only if a key was last written at this revision, where 0 means never."""
        same = {"key": self.key(name), "target": "MOD", "result": "EQUAL", "mod_revision": revision}
        reply = self.call("kv/txn", timeout, compare=[same], success=operations)
        return reply if reply.get("succeeded") else None

    def call(self, method: str, timeout: float, **request: object) -> dict[str, Any]:
        """Try each member in turn, starting with the last that answered."""
        first, count = self._first, len(self._members)
        for place in range(first, first + count):
            host, port = self._members[place % count]
            try:
                reply = self._post(host, port, method, timeout, request)
            except (OSError, HTTPException, ValueError) as error:
                cause = f"etcd at {host}:{port}: {error}"
            else:
                self._first = place % count
                return reply
        raise StoreError(cause)

    def _post(
        self, host: str, port: int, method: str, timeout: float, body: object
    ) -> dict[str, Any]:
        connection = HTTPConnection(host, port, timeout)
        if self._tls:
            connection = HTTPSConnection(host, port, timeout=timeout, context=self._tls)
        with closing(connection):
            connection.request("POST", f"/v3/{method}", json.dumps(body))
            response = connection.getresponse()
            text = response.read()
        if response.status != 200 or "error" in (reply := dict(json.loads(text))):
            raise ValueError(f"{response.reason}: {text[:200].decode(errors='replace').strip()}")
        return reply


def value_of(entry: dict[str, Any]) -> bytes:
    return b64decode(entry.get("value", ""))
