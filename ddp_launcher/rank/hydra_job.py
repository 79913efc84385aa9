"""Calling the task as Hydra would. Rank 0 owns the job; the others get the same config, folder and logging."""

import contextlib
import copy
import functools
import os
import pickle
from pathlib import Path
from typing import Any, cast

import hydra.utils
from hydra.core.utils import configure_log, run_job
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from ddp_launcher.errors import JobError
from ddp_launcher.hydra_adapter.internals import hydra_state
from ddp_launcher.hydra_adapter.internals.config_copy import quick_copies
from ddp_launcher.program import configs
from ddp_launcher.protocol import Assignment
from ddp_launcher.rank import resolvers
from ddp_launcher.rank.callbacks import CallbacksOfRank0
from ddp_launcher.rank.reporter import Reporter
from ddp_launcher.rank.torch_hooks import TorchHooks


class HydraJob:
    def __init__(self, assignment: Assignment, reporter: Reporter, hooks: TorchHooks) -> None:
        self._assignment = assignment
        self._reporter = reporter
        self._hooks = hooks
        self._restore_hydra_state()
        self._config = configs.unpack(assignment.job.config)
        self._context: HydraContext = pickle.loads(assignment.program.context)

    def run(self, task: TaskFunction) -> None:
        hydra_state.fix_now(self._assignment.start.now)
        if self._assignment.world_size > 1 or self._assignment.job.max_restarts:
            resolvers.agree(self._config, self._assignment, self._reporter)

        @functools.wraps(task, updated=())
        def supervised(config: DictConfig) -> Any:
            until_task.close()
            return self._call(task, config)

        with contextlib.ExitStack() as until_task:
            until_task.enter_context(quick_copies())
            if self._assignment.rank == 0:
                self._run_as_owner(supervised)
            else:
                self._run_as_peer(supervised)

    def _restore_hydra_state(self) -> None:
        """After the script's import, which would refuse to register a resolver that is there already."""
        program = self._assignment.program
        # First and at once: it imports the modules of structured configs, which may register resolvers too.
        hydra_state.singletons().update(pickle.loads(program.singletons))
        hydra_state.resolvers().update({name: pickle.loads(pickled) for name, pickled in program.resolvers.items()})

    def _call(self, task: TaskFunction, config: DictConfig) -> Any:
        pid = os.getpid()
        try:
            if self._assignment.job.init_process_group:
                self._hooks.form_group()
            return task(config)
        except BaseException as error:
            if os.getpid() != pid:
                raise
            if isinstance(error, SystemExit) and not error.code:
                return None
            # At once, not after the callbacks: peers may be waiting in a collective.
            self._reporter.raised(error)
            if isinstance(error, SystemExit):
                raise JobError(f"The task called sys.exit({error.code!r})") from error
            raise

    def _run_as_owner(self, task: TaskFunction) -> None:
        if isinstance(self._context.callbacks, type):  # they could not be pickled
            self._context.callbacks = self._context.callbacks(self._config)
        if hydra_state.has_callbacks(self._context.callbacks):
            self._context.callbacks = cast(Any, CallbacksOfRank0(self._context.callbacks, self._reporter))
        result = run_job(
            task_function=task,
            config=self._config,
            job_dir_key="hydra.runtime.output_dir",
            job_subdir_key=None,
            hydra_context=self._context,
        )
        if not self._reporter.failed:
            self._reporter.returned(self._hooks.formed_group, result)

    def _run_as_peer(self, task: TaskFunction) -> None:
        job = self._assignment.job
        os.makedirs(job.output_dir, exist_ok=True)
        if configs.changes_directory(self._config):
            os.chdir(job.output_dir)
        own = copy.deepcopy(self._config)
        OmegaConf.set_readonly(self._config.hydra, True)
        # Hydra 1.4 can restrict what logging and `instantiate` may call.
        allowed = getattr(self._context, "execution_whitelist", None)
        with hydra_state.current_job(self._config), _whitelist(allowed):
            _rename_log_files(own.hydra.job_logging, self._assignment.rank)
            configure_log(own.hydra.job_logging, own.hydra.verbose)
            os.environ.update(job.env_set)  # as run_job does on rank 0
            task(configs.drop_hydra_node(own))
        self._reporter.returned(self._hooks.formed_group, None)


def _whitelist(allowed: Any) -> Any:
    if allowed is None:
        return contextlib.nullcontext()
    return hydra.utils.execution_whitelist(allowed, reset=True)  # type: ignore[attr-defined,unused-ignore]


def _rename_log_files(job_logging: Any, rank: int) -> None:
    for handler in ((job_logging or {}).get("handlers") or {}).values():
        if handler and (name := handler.get("filename")) and not str(name).startswith("/dev/"):
            handler.filename = configs.as_literal(str(Path(name).with_suffix(f".rank{rank}{Path(name).suffix}")))
