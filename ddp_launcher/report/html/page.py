"""Putting the data, our scripts and plotly's into one file."""

import base64
import hashlib
import json
import string
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from ddp_launcher.errors import LauncherError
from ddp_launcher.report.html.data import collect

# They share one scope, since a page that is opened as a file cannot import modules. Each uses only those before it.
# Clusters have old browsers, so they use nothing newer than plotly does: Firefox 92 and Safari 15.4.
_SCRIPTS = """
    dom labels filter state goal problems answer table comparison charts pointer curves parameters timeline main paper
"""


def render_page(sweep_dir: Path, *, is_live: bool, mean_over: Sequence[str] = ()) -> str:
    ours = "".join(_read(f"scripts/{name}.js") for name in _SCRIPTS.split())
    scripts = {"plotly": _plotly_script(), "script": f'"use strict";\n{ours}'}
    data = json.dumps(collect(sweep_dir, is_live, mean_over), allow_nan=False, separators=(",", ":"))
    # Users' text enters the page only here. With each `<` escaped, it cannot close its <script> element.
    data = data.replace("<", "\\u003c")
    # The browser is told to run these two scripts alone, and to fetch nothing.
    hashes = " ".join(map(_hash, scripts.values()))
    return string.Template(_read("page.html")).substitute(scripts, data=data, hashes=hashes, style=_read("page.css"))


def _plotly_script() -> str:
    try:
        script = resources.files("plotly") / "package_data" / "plotly.min.js"
    except ImportError:
        raise LauncherError("hydra-ddp report needs plotly: pip install plotly") from None
    return script.read_text(encoding="utf-8")


def _read(name: str) -> str:
    return (Path(__file__).parent / name).read_text(encoding="utf-8")


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
