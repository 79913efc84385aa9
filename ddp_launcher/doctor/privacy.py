"""Making the doctor's output fit for a public bug report. Errors and tracebacks may quote anything."""

import contextlib
import getpass
import os
import re
import socket
from collections.abc import Mapping

_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
_SHORTEST_SECRET = 6  # a shorter value, such as 1 or true, is a switch
_PATTERNS = {
    r"(?<=://)[^/\s]+@": "<login>@",
    r"\b(GPU|MIG)-[0-9a-f-]{8,}": r"\1-<uuid>",
    r"\b(?!127\.)\d{1,3}(\.\d{1,3}){3}(?=[\]:<])": "<address>",  # before a port, unlike a version of four numbers
    r"(?<=of user )[^)]+": "<user>",
}


def without_secrets(text: str, environ: Mapping[str, str], folder: str) -> str:
    """`folder` is the doctor's own, which is gone by the time that the text is read."""
    hidden = {folder: "<tmp>", os.path.expanduser("~").rstrip("/"): "~"}
    for name, value in environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            hidden[value] = f"<{name}>"
    for value in sorted(filter(None, hidden), key=len, reverse=True):
        text = text.replace(value, hidden[value])
    patterns = {**_PATTERNS, rf"\b{re.escape(socket.gethostname())}\b": "<host>"}
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        patterns[rf"(?<=/){re.escape(getpass.getuser())}(?=/)"] = "<user>"
    for pattern, stand_in in patterns.items():
        text = re.sub(pattern, stand_in, text)
    return text
