"""The secret that a user's ranks share when SYNCCL_SECRET is not set: a file in the user's home."""

import os
import secrets
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from synccl.errors import CommunicationError

_CURE = "set SYNCCL_SECRET to the same random text on all ranks"


def secret_path() -> Path:
    folder = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(folder):
        folder = os.path.expanduser("~/.local/state")
    if not os.path.isabs(folder):
        raise CommunicationError(f"this user has no home to keep a secret in; {_CURE}")
    return Path(folder, "isn", "synccl-secret")


def users_secret() -> str:
    """Return the secret, which the first rank to ask makes."""
    path = secret_path()
    try:
        if not path.exists():
            _create(path)
        status = path.stat()
        secret = path.read_text(errors="replace").strip()
    except OSError as error:
        raise CommunicationError(
            f"cannot keep a secret in {path} ({error.strerror}); {_CURE}"
        ) from None
    if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise CommunicationError(f"{path} is open to other users; delete it, or {_CURE}")
    if not secret:
        raise CommunicationError(f"{path} is empty; delete it, or {_CURE}")
    return secret


def _create(path: Path) -> None:
    """Publish a finished file by a hard link, which is atomic on NFS too, and never replaces."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # its mode is 0600
        draft.write(secrets.token_hex(32) + "\n")
        draft.flush()
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            os.link(draft.name, path)
