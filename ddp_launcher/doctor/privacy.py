"""Making an error's text fit for a public bug report. Errors and tracebacks may quote anything."""

import contextlib
import getpass
import os
import re
import socket
from collections.abc import Mapping

_SECRET_NAME = re.compile(r"(KEY|AUTH|PASS)$|(KEY|PASS)_|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_SWITCH = re.compile(r"\d?|true|false|yes|no|on|off", re.IGNORECASE)
_PATTERNS = {
    r"(?<=://)\S+@": "<login>@",
    r"\b(GPU|MIG)-[0-9a-f-]{8,}": r"\1-<uuid>",
    r"(?<![\w.])(?!127\.)\d{1,3}(\.\d{1,3}){3}(?!\.?\w)": "<address>",
    r"(?<![\w:])[0-9a-f]{4}(:[0-9a-f]{0,4}){2,7}(?![\w:])": "<address>",
    r"(?<=of user )[^)]+": "<user>",
}


def without_secrets(text: str, environ: Mapping[str, str], folder: str) -> str:
    """`folder` is the doctor's own, which is gone by the time that the text is read."""
    words = {folder: "<tmp>", os.path.expanduser("~").rstrip("/"): "~", socket.gethostname(): "<host>"}
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        words[getpass.getuser()] = "<user>"
    for name, value in environ.items():
        if _SECRET_NAME.search(name) and not _SWITCH.fullmatch(value):
            words[value] = words[repr(value)[1:-1]] = f"<{name}>"
    any_word = "|".join(map(re.escape, sorted(filter(None, words), key=len, reverse=True)))
    text = re.sub(rf"(?<![^\W_])({any_word})(?![^\W_])", lambda found: words[found[1]], text)
    for pattern, stand_in in _PATTERNS.items():
        text = re.sub(pattern, stand_in, text)
    return text
