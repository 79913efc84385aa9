"""Each way to install, in a new environment that borrows only the dependencies from this one."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import hydra
import pytest

from harness import ROOT
from manual import blocks


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def install_by(way, app, source, env):
    """The clone and the git URL are installed by the README's own lines."""
    from_clone, from_url, *_ = (block.text for block in blocks("README.md", "Install"))
    line = {"clone": from_clone, "git": from_url, "editable": "pip install -e .", "wheel": "pip install *.whl"}[way]
    if way == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", app.folder, source)
    elif way == "git":
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "copy"]):
            run("git", *step, cwd=source)
    command = ["bash", "-ec", f'pip() {{ "$PYTHON" -m pip "$@"; }}; {line}']
    variables = {"PYTHON": str(env / "bin/python"), "URL": source.as_uri()}
    output = app.spawn(command, variables, cwd=source if way in ("clone", "editable") else app.folder).wait().output
    assert "does not provide the extra" not in output
    if way != "editable":
        shutil.rmtree(source)


@pytest.mark.parametrize("way", ["clone", "git", "wheel", "editable"])
def test_an_install_runs_a_sweep_and_its_report(app, way):
    source, env = app.folder / "source", app.folder / "env"
    generated = shutil.ignore_patterns(".*", "__pycache__", "build", "multirun", "outputs", "*.egg-info")
    shutil.copytree(ROOT, source, ignore=generated)
    venv.create(env, symlinks=True)
    # Python reads no .pth file in a folder that is added in this way, so this checkout's own install stays out.
    next(env.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(str(Path(hydra.__file__).parents[1]))
    install_by(way, app, source, env)

    app.file("tool/pyproject.toml", '[project]\nname = "tool"\nversion = "1"\nscripts = {tool = "tool.cli:main"}')
    app.file("tool/tool/__init__.py", "import os\nIMPORTED_BY = os.getpid()")
    app.file(
        "tool/tool/cli.py",
        """
        import os, hydra, ddp_launcher, tool

        @hydra.main(version_base="1.3")
        def main(cfg):
            return [cfg.x, os.environ["WORLD_SIZE"], tool.IMPORTED_BY == os.getpid(), ddp_launcher.__file__]
        """,
    )
    run(env / "bin/python", "-m", "pip", "install", "-q", app.folder / "tool")
    output = app.spawn([env / "bin/tool", *app.command("+x=1,2", nproc_per_node=2)[2:]]).wait().output
    assert [value[:3] for value in app.values()] == [[1, "2", True], [2, "2", True]]
    assert app.values()[0][3].startswith(str(source if way == "editable" else env))
    assert "launcher only" not in output
    app.spawn([env / "bin/hydra-ddp", "run", env / "bin/tool", "+x=3,4", f"hydra.sweep.dir={app.sweep_dir}"]).wait()
    assert sorted(value[:3] for value in app.values())[2:] == [[3, "1", True], [4, "1", True]]

    app.spawn([env / "bin/hydra-ddp", "report", app.sweep_dir]).wait()
    assert (ROOT / "ddp_launcher/report/html/scripts/charts.js").read_text() in (
        app.sweep_dir / "report.html"
    ).read_text()
