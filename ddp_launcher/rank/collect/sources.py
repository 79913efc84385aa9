"""Listening to the libraries that a script imports. Lightning finds us by itself, through an entry point."""

import contextlib
import functools
from collections.abc import Callable
from types import ModuleType

from ddp_launcher.compat import trackers
from ddp_launcher.compat.import_hook import after_import
from ddp_launcher.rank.metrics import log as metrics
from ddp_launcher.rank.metrics.pruning import JobPruned


def install() -> None:
    """Imports none of these libraries."""
    hooks: dict[str, Callable[[ModuleType], None]] = {
        "torch": _count_optimizer_steps,
        "transformers.trainer": _add_transformers_callback,
        **{name: functools.partial(patch, on_logged=_on_logged) for name, patch in trackers.PATCHES.items()},
    }
    for name, hook in hooks.items():
        after_import(name, functools.partial(_try_hook, hook))


def _try_hook(hook: Callable[[ModuleType], None], module: ModuleType) -> None:
    try:
        hook(module)
    except Exception as error:
        if collector := metrics.collector():
            collector.report(error)


def _count_optimizer_steps(torch: ModuleType) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    is_compiling = torch.compiler.is_compiling

    def after_step(*_: object) -> None:
        # torch.compile would break its graph here, or fail.
        if not is_compiling() and (collector := metrics.collector()):
            collector.note_progress()

    register_optimizer_step_post_hook(after_step)


def _add_transformers_callback(trainer: ModuleType) -> None:
    from ddp_launcher.rank.collect.transformers import CollectMetrics

    trackers.add_default_callback(trainer, CollectMetrics)


def _on_logged(source: str, read: trackers.Read) -> None:
    """The tracker's call has returned, so the job may end here without harm to the tracker's files."""
    if not ((collector := metrics.collector()) and collector.is_on) or collector.is_in_sanity_check:
        return
    try:
        for values, step in read():
            collector.add(source, values, step)
        if not collector.is_in_trainer:
            collector.ask_pruner()
    except JobPruned:
        with contextlib.suppress(Exception):
            trackers.flush_writers()  # the script's own `writer.close()` will not run
        raise
    except Exception as error:
        collector.switch_off(error)
