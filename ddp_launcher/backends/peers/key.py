"""The key that launchers prove to each other."""

import contextlib
import hashlib
import hmac
import os
import secrets
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ddp_launcher.errors import LauncherError
from ddp_launcher.settings.variables import KEY

ADVICE = f"Give all nodes the same {KEY}, or a shared home folder."
TAG_BYTES = hashlib.sha256().digest_size


class Key:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def tag(self, context: str, data: bytes = b"") -> bytes:
        """An HMAC. `context` names the message's place in its connection, so that the tag is valid nowhere else."""
        return hmac.digest(self._secret, context.encode(errors="replace") + b"\0" + data, "sha256")

    def seal(self, context: str, data: bytes) -> bytes:
        return self.tag(context, data) + data

    def open(self, context: str, sealed: bytes) -> bytes | None:
        """The data, or None if its tag is wrong."""
        tag, data = sealed[:TAG_BYTES], sealed[TAG_BYTES:]
        return data if hmac.compare_digest(tag, self.tag(context, data)) else None


def load_key(environ: Mapping[str, str]) -> Key:
    if secret := environ.get(KEY, "").strip():
        return Key(os.fsencode(secret))
    path = Path.home() / ".config" / "hydra-ddp-launcher" / "key"
    try:
        if not path.exists():
            _create(path)
        stored = path.read_bytes().strip()
        mode = path.stat().st_mode
    except OSError as error:
        raise LauncherError(f"Cannot use the key file {path}: {error.strerror}. {ADVICE}") from None
    if mode & 0o077:
        raise LauncherError(f"The key file {path} is open to other users. Give it mode 0600.")
    if not stored:
        raise LauncherError(f"The key file {path} is empty. Delete it, and a new key is made.")
    return Key(stored)


def _create(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:  # mode 0600
        file.write(secrets.token_hex(32) + "\n")
        file.flush()
        # All nodes may do this at once. A hard link never shows a half-written file, and only the first succeeds.
        with contextlib.suppress(FileExistsError):
            os.link(file.name, path)
