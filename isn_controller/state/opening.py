"""From `--state` to a store."""

import os
from pathlib import Path
from urllib.parse import quote

from isn_common.tls import Credentials
from isn_controller.errors import InputError
from isn_controller.state.interface import Store
from isn_controller.state.sqlite import SqliteStore, holds_unused_orders


def open_store(state: str, etcd_tls: Credentials | None) -> Store:
    if state.lower().startswith("etcd://"):
        from isn_controller.state.etcd import EtcdStore  # its messages are slow to load

        return EtcdStore(state, etcd_tls)
    if "://" in state or etcd_tls:
        raise InputError(f"--state {state!r:.200} is not like etcd://host:2379")
    return SqliteStore(state)


def default_path(topology: str, port: int) -> str:
    """Return the state file for this topology and port, unless one of the two seems to have
    changed: to start without the earlier orders would put drained links back to work."""
    folder = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "isn")
    name = quote(topology, safe="")[:200]
    path = folder / f"{name}-{port}.db"
    if os.path.exists(path):
        return str(path)
    for other in sorted(folder.glob("*-*.db")):
        other_name, _, other_port = other.stem.rpartition("-")
        if (other_name == name or other_port == str(port)) and holds_unused_orders(other):
            raise InputError(
                f"{other} holds orders, from a start with another port or topology name; give "
                f"--state {other} to keep them, or --state {path} once to start without them"
            )
    return str(path)
