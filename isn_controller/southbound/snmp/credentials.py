"""The file that holds SNMP's secrets. No message repeats anything that it says."""

import re
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gufo.snmp import user as usm

from isn_controller.errors import InputError
from isn_controller.topology import located_yaml

_AUTH = {
    "md5": usm.Md5Key,
    "sha": usm.Sha1Key,
    "sha1": usm.Sha1Key,
    "sha224": usm.Sha224Key,
    "sha256": usm.Sha256Key,
    "sha384": usm.Sha384Key,
    "sha512": usm.Sha512Key,
}
_PRIVACY = {
    "des": usm.DesKey,
    "aes": usm.Aes128Key,
    "aes128": usm.Aes128Key,
    "aes192": usm.Aes192Key,
    "aes256": usm.Aes256Key,
}
_V3_KEYS = ("user", "auth", "auth_password", "privacy", "privacy_password")
_SHAPE = f"it takes `community: …` for SNMPv2c, or for v3 these keys: {', '.join(_V3_KEYS)}"
_MOST_VALUES = 100
#: RFC 3414's.
_SHORTEST_PASSWORD = 8
_LONGEST_SECRET = 255


@dataclass(frozen=True)
class SnmpCredentials:
    community: str = field(default="", repr=False)
    user: usm.User | None = field(default=None, repr=False)


def read_snmp_credentials(path: Path) -> SnmpCredentials:
    try:
        mode = path.stat().st_mode
    except OSError as error:
        raise InputError(
            f"cannot read the file that --snmp names: {error.strerror}; it takes a file that holds "
            "the community or the passwords, and not the secret itself"
        ) from None
    if stat.S_ISREG(mode) and mode & stat.S_IROTH:
        raise InputError(f"{path}: every user can read its secrets; run: chmod o-r {path}")
    entries = _entries(path)
    if "community" in entries:
        if len(entries) > 1:
            raise InputError(f"{path}: give a community or a user, not both")
        return SnmpCredentials(community=entries["community"])
    if "user" not in entries:
        raise InputError(f"{path}: {_SHAPE}")
    auth = _key(path, entries, "auth", _AUTH)
    privacy = _key(path, entries, "privacy", _PRIVACY)
    if privacy and not auth:
        raise InputError(f"{path}: privacy needs auth and auth_password too")
    if auth:
        # Making a key from a password hashes a megabyte, so it is not left to each session.
        for key in filter(None, (privacy, auth)):
            key.key = auth.get_master_key(key.key)
            key.key_type = usm.KeyType.Master
    return SnmpCredentials(user=usm.User(entries["user"], auth_key=auth, priv_key=privacy))


def _entries(path: Path) -> dict[str, str]:
    try:
        document = located_yaml.load(path, most_values=_MOST_VALUES)
    except InputError as error:
        line = re.match(r":\d+", str(error).removeprefix(str(path)))
        raise InputError(
            f"{path}{line[0] if line else ''}: cannot be read as YAML; check that you may read it, "
            "and put secrets in single quotes"
        ) from None
    if not isinstance(document, dict):
        raise InputError(f"{path}: {_SHAPE}")
    entries = {}
    for key, value in document.items():
        place = f"{path}:{located_yaml.line_of(document, [key])}"
        name = re.sub(r"[ \-]", "_", key)
        if name not in ("community", *_V3_KEYS):
            raise InputError(f"{place}: unknown key; {_SHAPE}")
        if not isinstance(value, str) or not 0 < len(value.encode()) <= _LONGEST_SECRET:
            raise InputError(
                f"{place}: {name} must be text of up to {_LONGEST_SECRET} bytes; put it in quotes"
            )
        entries[name] = value
    return entries


def _key(path: Path, entries: dict[str, str], name: str, kinds: dict[str, Any]) -> Any:
    protocol = entries.get(name)
    password = entries.get(f"{name}_password")
    if protocol is None and password is None:
        return None
    kind = kinds.get(re.sub(r"[ _\-]", "", protocol or "").lower())
    if not kind:
        raise InputError(f"{path}: {name} must be one of {', '.join(kinds)}")
    if len(password or "") < _SHORTEST_PASSWORD:
        raise InputError(f"{path}: {name}_password needs {_SHORTEST_PASSWORD} characters or more")
    return kind(entries[f"{name}_password"].encode())
