"""The environments, and how each is built. It needs micromamba, which brings each Python from conda-forge."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
FOLDER = ROOT / ".venv-matrix"

TEST_TOOLS = ("hypothesis", "pytest", "pytest-timeout", "pytest-xdist", "lightning", "accelerate")
# The lowest versions that setup.py allows.
LOWEST = (
    *("hydra-core==1.3.2", "omegaconf==2.3.0", "joblib==1.4.0", "cloudpickle==3.0.0", "psutil==6.0.0", "pyyaml==6.0"),
    *("rich==13.7.0", "scipy==1.11.1", "plotly==5.20.0", "optuna==2.10.0", "numpy<2", "sqlalchemy<2"),
)


@dataclass(frozen=True)
class Environment:
    torch: str
    python: str
    source: str  # of torch: "pip" gives the CUDA build, which runs on the CPU too
    pins: tuple[str, ...] = ()

    @property
    def name(self):
        return f"torch{self.torch}"

    @property
    def folder(self):
        return FOLDER / self.name

    @property
    def interpreter(self):
        return self.folder / "bin/python"

    def build(self):
        """Does nothing if the environment is newer than the files that describe it."""
        ready, described_at = self.folder / "ready", max(Path(f).stat().st_mtime for f in (__file__, ROOT / "setup.py"))
        if ready.exists() and ready.stat().st_mtime > described_at:
            return
        from_conda = [f"pytorch-cpu={self.torch}"] if self.source == "conda-forge" else []
        create = ["micromamba", "create", "-qy", "--override-channels", "-c", "conda-forge", "-p", self.folder]
        subprocess.run([*create, f"python={self.python}", "uv", *from_conda], check=True)
        # uv unpacks a CUDA build's gigabytes much faster than pip. It keeps conda-forge's torch, which fits the range.
        install = [self.folder / "bin/uv", "pip", "install", "-q", "--python", self.interpreter]
        project = ["-e", f"{ROOT}[optuna,report,examples]"]
        subprocess.run([*install, *project, f"torch=={self.torch}.*", *TEST_TOOLS, *self.pins], check=True)
        ready.touch()


# docs/environments.md has the same table, and a test keeps it so.
ENVIRONMENTS = (
    Environment("2.4", "3.10", "conda-forge", LOWEST),
    Environment("2.5", "3.11", "conda-forge"),
    Environment("2.6", "3.13", "pip"),
    Environment("2.7", "3.12", "conda-forge"),
    Environment("2.8", "3.13", "conda-forge"),
    Environment("2.9", "3.10", "conda-forge"),
    Environment("2.10", "3.14", "conda-forge"),
    Environment("2.11", "3.12", "pip"),
    Environment("2.12", "3.11", "conda-forge"),
    Environment("2.13", "3.11", "conda-forge"),
    Environment("2.14", "3.13", "conda-forge"),
    Environment("2.15", "3.11", "pip"),
    Environment("2.16", "3.14", "pip"),
)
