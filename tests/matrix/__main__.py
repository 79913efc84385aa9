"""Builds each environment, and runs the tests that are marked `matrix` in it."""

import argparse
import subprocess
import sys
import time

from matrix.environments import ENVIRONMENTS, ROOT

BY_NAME = {each.torch: each for each in ENVIRONMENTS} | {"oldest": ENVIRONMENTS[0], "newest": ENVIRONMENTS[-1]}
# The hangs are the jobs of one sweep, so each file stays on one worker. They mostly sleep, hence the third worker.
PYTEST = ["-m", "pytest", "-n", "3", "--dist", "loadfile", "-m", "matrix", "tests/hangs", "tests/unit", "tests/core"]

parser = argparse.ArgumentParser(prog="python -m matrix", description=__doc__)
parser.add_argument("names", nargs="*", metavar="TORCH", help=f"some of {' '.join(BY_NAME)}; none runs all")
parser.add_argument("--build-only", action="store_true")
arguments = parser.parse_args()
if unknown := [name for name in arguments.names if name not in BY_NAME]:
    parser.error(f"there is no environment {unknown[0]}. Choose among {' '.join(BY_NAME)}.")

results = []
for environment in [BY_NAME[name] for name in arguments.names] or ENVIRONMENTS:
    start = time.monotonic()
    try:
        environment.build()
        if not arguments.build_only:
            subprocess.run([environment.interpreter, *PYTEST], cwd=ROOT, check=True)
        result = "ok"
    except subprocess.CalledProcessError:
        result = "FAILED"
    except FileNotFoundError as error:
        sys.exit(f"The matrix needs {error.filename} on the PATH: see CONTRIBUTING.md.")
    title = f"torch {environment.torch} from {environment.source}, Python {environment.python}"
    results.append(f"{result:6} {time.monotonic() - start:4.0f} s  {title}")
print("\n".join(results))
sys.exit(any(line.startswith("FAILED") for line in results))
