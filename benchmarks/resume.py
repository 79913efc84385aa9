"""The CPU time of a resume with nothing to do, beside another commit. Arguments: the commit, and a number of jobs."""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from beside import python_for
from measure import HERE

APP = """
import hydra

@hydra.main(version_base="1.3")
def main(cfg):
    return cfg.x

if __name__ == "__main__":
    main()
"""


def cpu_seconds(python, *words, cwd):
    def used():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = used()
    done = subprocess.run([python, "-m", "ddp_launcher", *words], cwd=cwd, check=True, capture_output=True, text=True)
    return used() - before, done.stdout


def main(commit, jobs):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (base := folder / "base").mkdir()
        archive = subprocess.run(["git", "archive", commit], cwd=HERE.parent, check=True, capture_output=True)
        subprocess.run(["tar", "x"], cwd=base, input=archive.stdout, check=True)
        theirs, ours = python_for(base, folder / "theirs"), python_for(HERE.parent, folder / "ours")
        (project := folder / "project").mkdir()
        (project / "app.py").write_text(APP)
        sweep = "run", "app.py", f"+x=range({jobs})", "hydra.sweep.dir=runs"
        cpu_seconds(theirs, *sweep, cwd=project)
        # The commit goes first, since it may not read what this checkout saves.
        for label, python in ((commit, theirs), ("this checkout, first", ours), ("this checkout, again", ours)):
            seconds, output = cpu_seconds(python, *sweep, "hydra.launcher.resume=true", cwd=project)
            if f"{jobs} of these jobs are done already" not in output:
                raise SystemExit(f"{label} has not kept all jobs")
            print(f"{label}: {seconds:.1f} s of CPU", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
