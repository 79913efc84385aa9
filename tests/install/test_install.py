"""Each way to install, in a new environment that borrows only the dependencies from this one."""

import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from harness import ROOT


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


@pytest.mark.parametrize("way", ["wheel", "git", "editable"])
def test_the_plugin_is_found_and_runs_a_console_entry_point(app, way):
    source, env = app.folder / "source", app.folder / "env"
    generated = shutil.ignore_patterns(".*", "__pycache__", "build", "multirun", "outputs", "*.egg-info")
    shutil.copytree(ROOT, source, ignore=generated)
    venv.create(env, symlinks=True)
    # Python reads no .pth file in a folder that is added in this way, so this checkout's own install stays out.
    next(env.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install = [env / "bin/python", "-m", "pip", "install", "-q", "--no-deps", "--ignore-installed"]
    if way == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", app.folder, source)
        run(*install, *app.folder.glob("*.whl"))
    elif way == "git":
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "copy"]):
            run("git", *step, cwd=source)
        run(*install, f"git+file://{source}")
    else:
        run(*install, "-e", source)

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
    run(*install, app.folder / "tool")
    output = app.spawn([env / "bin/tool", *app.command("+x=1,2", nproc_per_node=2)[2:]]).wait().output
    assert [value[:3] for value in app.values()] == [[1, "2", True], [2, "2", True]]
    assert app.values()[0][3].startswith(str(source if way == "editable" else env))
    assert "launcher only" not in output
    app.spawn([env / "bin/hydra-ddp", "run", env / "bin/tool", "+x=3,4", f"hydra.sweep.dir={app.sweep_dir}"]).wait()
    assert sorted(value[:3] for value in app.values())[2:] == [[3, "1", True], [4, "1", True]]
