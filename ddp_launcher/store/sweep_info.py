"""`.ddp/sweep.json`: how the latest run of a sweep was started, and what it optimises."""

import contextlib
import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

from ddp_launcher.store import migration
from ddp_launcher.store.record import FORMAT
from ddp_launcher.system.files import write_atomically


@dataclass(frozen=True)
class SweepInfo:
    command: list[str] = field(default_factory=list)
    cwd: str = ""
    directions: list[str] = field(default_factory=list)  # minimize or maximize, for each objective
    metrics: list[str] = field(default_factory=list)  # the objectives' names; none if they are the returned value
    started_at: float = 0
    output_subdir: str | None = ".hydra"  # where in its folder a job's config is saved
    # `hydra.sweeper.objective`. With None, a metric's value is the returned dict's, or else the last logged one.
    objective: str | None = None
    mean_over: list[str] = field(default_factory=list)  # keys without a leading +, such as seed
    for_each: list[str] = field(default_factory=list)  # the keys whose combinations each have a search of their own
    budget_s: float | None = None  # of each of those searches
    ignore_keys: list[str] = field(default_factory=list)
    sweep_dir: str = ""  # where the folder was at the time
    former_dirs: list[str] = field(default_factory=list)  # where it was in earlier runs, if elsewhere
    # The rest is for starting the command again. For these three, see `Restart`.
    is_run_dir: bool = False
    first_overrides: list[str] | None = None
    times: list[tuple[list[str], str]] = field(default_factory=list)
    # For the others, see restart/surroundings.py.
    host: str = ""
    engine: str | None = None  # such as "Open MPI with 4 tasks" or "Slurm job 17"
    is_one_of_tasks: bool = False  # the engine has started several launchers, and not just granted a machine
    variables: dict[str, str] = field(default_factory=dict)  # a few that steer the launcher, such as PYTHONPATH
    variable_digests: dict[str, str | None] = field(default_factory=dict)  # of those that the config reads
    salt: str = ""  # for these digests. Without one, the folder's digests are made from the values themselves.


def write_info(sweep_dir: Path, info: SweepInfo) -> None:
    write_atomically(_file(sweep_dir), json.dumps({"format": FORMAT, **dataclasses.asdict(info)}).encode())


def keep_info(sweep_dir: Path, run: int) -> None:
    """Call it before a later run writes its info: a rerun needs the command that ran its job."""
    if not _file(sweep_dir, run).exists():  # else the info is of a later start that ran no job
        with contextlib.suppress(FileNotFoundError):
            write_atomically(_file(sweep_dir, run), _file(sweep_dir).read_bytes())


def read_info(sweep_dir: Path, run: int | None = None) -> SweepInfo:
    """That of `run` if it was kept, else the latest. Empty for a sweep that has none."""
    try:
        path = _file(sweep_dir, run) if run and _file(sweep_dir, run).exists() else _file(sweep_dir)
        data = json.loads(path.read_bytes())
        if data["format"] < FORMAT:
            data = migration.upgrade_info(data, sweep_dir)
        return SweepInfo(**{f.name: data[f.name] for f in dataclasses.fields(SweepInfo) if f.name in data})
    except (OSError, ValueError, KeyError, TypeError):
        return SweepInfo()


def _file(sweep_dir: Path, run: int | None = None) -> Path:
    return sweep_dir / ".ddp" / ("sweep.json" if run is None else f"sweep-{run}.json")
