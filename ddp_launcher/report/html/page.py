"""Putting the data, our script and plotly's into one file."""

import base64
import hashlib
import json
import string
from importlib import resources
from pathlib import Path

from ddp_launcher.errors import LauncherError
from ddp_launcher.report.html.data import collect


def render_page(sweep_dir: Path, *, is_live: bool) -> str:
    scripts = {"plotly": _plotly_script(), "script": _read("plots.js") + _read("page.js")}
    # Users' text enters the page only here. With each `<` escaped, it cannot close its <script> element.
    data = json.dumps(collect(sweep_dir, is_live), allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")
    # The browser is told to run these two scripts alone, and to fetch nothing.
    hashes = " ".join(map(_hash, scripts.values()))
    return string.Template(_read("page.html")).substitute(scripts, data=data, hashes=hashes, style=_read("page.css"))


def _plotly_script() -> str:
    try:
        script = resources.files("plotly") / "package_data" / "plotly.min.js"
    except ImportError:
        raise LauncherError("hydra-ddp report needs plotly: pip install 'hydra-ddp-launcher[report]'") from None
    return script.read_text(encoding="utf-8")


def _read(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
