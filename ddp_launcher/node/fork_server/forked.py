"""Making a forked process equal to a new interpreter, before it becomes a rank."""

import contextlib
import encodings.idna  # noqa: F401  # each rank's first connection needs it: 2 ms
import functools
import inspect
import itertools
import os
import sys
import traceback
from typing import Any, NoReturn

from omegaconf import OmegaConf

import ddp_launcher.settings.configs  # noqa: F401  # each job's pickled config refers to it
from ddp_launcher.compat import lightning
from ddp_launcher.compat.environ_watch import watching_environ
from ddp_launcher.compat.hydra import config_copy, entry
from ddp_launcher.errors import LauncherError
from ddp_launcher.node.fork_server.dependencies import Dependencies
from ddp_launcher.program import script
from ddp_launcher.protocol.rank import Assignment
from ddp_launcher.rank.cold import exec_cold
from ddp_launcher.rank.main import run
from ddp_launcher.system.channel import Channel
from ddp_launcher.system.extras import Extra, ExtraOff


@functools.cache
def fill_caches() -> None:
    """Work that the fork server does once, and that would cost each rank 17 ms."""
    config_copy.is_safe()
    with contextlib.suppress(LauncherError):  # only run_in_ranks=script needs it, and then the launcher has raised
        entry.install()
    # The interpolation parser builds its tables as it goes, and YAML compiles its patterns.
    hydra = {"runtime": {"output_dir": "folder"}, "job": {"name": "train"}}
    log_file = "${hydra.runtime.output_dir}/${hydra.job.name}.log"
    config = OmegaConf.create({"hydra": hydra, "file": log_file, "call": "${oc.select:hydra.job.num,1}", "list": [1.5]})
    OmegaConf.to_yaml(config, resolve=True)


def run_forked(imports: Dependencies, assignment: Assignment, channel: Channel[Any, Any]) -> NoReturn:
    libraries, pid = assignment.program.libraries, os.getpid()

    def start_cold_if_stale(name: str, value: str | None) -> None:
        is_other_rank = name in lightning.loaded_readers().values() and value != assignment.environment[name]
        if is_other_rank or imports.is_stale(name, value):
            advice = f"Export {name} or put it in hydra.job.env_set for a quicker start."
            print(
                f"Starting cold: the script changes {name}, which libraries read at import. {advice}", file=sys.stderr
            )
            sys.stdout.flush()
            exec_cold(assignment, channel)

    def check_loaded() -> None:
        for name in libraries.set_before:  # the fork server imported with these, expecting the script to set them too
            start_cold_if_stale(name, os.environ.get(name))

    def check_write(name: str, value: str | None) -> None:
        if os.environ.get(name) == value or os.getpid() != pid:
            return
        if script.is_loading and (name not in libraries.set_after or name in imports.read_late):
            start_cold_if_stale(name, value)
        if not script.is_loading and name in imports.read_late and not _is_torch_calling():
            imports.read_late.remove(name)
            print(
                f"Warning: the task sets {name}, but torch's compiler was imported ahead and may have read it "
                "already. Set it in hydra.job.env_set, or use hydra.launcher.start_method=spawn.",
                file=sys.stderr,
            )

    try:
        _set_environment({**assignment.environment, **imports.written})
        lightning.set_own_rank()
        _reseed_generators(imports)
    except Exception as error:
        channel.send(ExtraOff.after(Extra.WARM_START, error))
        exec_cold(assignment, channel)
    with watching_environ(on_write=check_write):
        run(assignment, channel, check_loaded)


def _reseed_generators(imports: Dependencies) -> None:
    # The `random` module's own generator reseeds itself at a fork.
    for generator in list(imports.unseeded):
        generator.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.set_state(numpy_random.RandomState().get_state())  # `seed()` would mark it as seeded


def _set_environment(wanted: dict[str, str | None]) -> None:
    for name in os.environ.keys() | wanted.keys():
        if (value := wanted.get(name)) is None:
            os.environ.pop(name, None)
        elif os.environ.get(name) != value:
            os.environ[name] = value


def _is_torch_calling() -> bool:
    return any(
        frame.f_globals.get("__name__", "").startswith("torch.")
        for frame, _ in itertools.islice(traceback.walk_stack(inspect.currentframe()), 5)
    )
