"""docs/tutorial.md, block by block."""

import re
import sys
from pathlib import Path

import pytest

from harness import ROOT

BLOCK = re.compile(r"(?:Save this as `(\S+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)


@pytest.mark.quick
def test_the_tutorial_ends_with_a_pruned_search_and_its_report(app):
    app.env["PATH"] = f"{Path(sys.executable).parent}:{app.env['PATH']}"
    app.sweep_dir, script = app.folder / "search", app.folder / "train.py"
    for name, language, text in BLOCK.findall((ROOT / "docs/tutorial.md").read_text()):
        if name:
            app.file(name, text)
        elif language == "diff":
            context, added = (line[1:] + "\n" for line in text.splitlines())
            assert context in script.read_text()
            script.write_text(script.read_text().replace(context, context + added))
        else:
            output = app.spawn(["bash", "-ec", text]).wait().output
    assert set(app.statuses()) == {"done", "pruned"} and len(app.statuses()) == 20
    assert output.endswith(f"{app.sweep_dir}/report.html\n") and (app.sweep_dir / "report.html").is_file()
