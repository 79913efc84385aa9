"""Calling the task as Hydra would. Rank 0 owns the job; the others get the same config, folder and logging."""

import contextlib
import copy
import functools
import os
import pickle
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import hydra.utils
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import JobReturn, configure_log, run_job
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.compat.hydra.config_copy import quick_copies
from ddp_launcher.errors import JobError
from ddp_launcher.program import configs, shutdown
from ddp_launcher.protocol.node import Returned
from ddp_launcher.protocol.rank import Assignment
from ddp_launcher.rank import cautions, resolvers
from ddp_launcher.rank.callbacks import CallbacksOfRank0
from ddp_launcher.rank.groups import Groups
from ddp_launcher.rank.pruning import JobPruned, Pruning
from ddp_launcher.rank.reporter import Reporter


class HydraJob:
    def __init__(self, assignment: Assignment, reporter: Reporter, groups: Groups, pruning: Pruning) -> None:
        self._pruning = pruning
        self._assignment, self._reporter, self._groups = assignment, reporter, groups
        self._is_whole_script = bool(assignment.program.script and assignment.program.script.is_whole)
        self._callbacks: CallbacksOfRank0 | None = None
        self._returned: Returned | None = None
        self._ending: BaseException | None = None  # what the task raised

    def run(self, task: TaskFunction) -> None:
        """Leaves as `@hydra.main` would: tracking libraries learn of a failure from its call of sys.exit."""

        @functools.wraps(task, updated=())
        def supervised(config: DictConfig) -> Any:
            until_task.close()
            return self._call(task, config)

        pid = os.getpid()
        try:
            self._load()
            with contextlib.ExitStack() as until_task:
                until_task.enter_context(quick_copies())
                result = (self._run_as_owner if self._assignment.rank == 0 else self._run_as_peer)(supervised)
            self._returned = None if self._reporter.failed else self._reporter.pack_result(result)
        except Exception as error:
            if os.getpid() != pid:
                raise
            self._reporter.raised(error)
            self._ending = self._ending or error
        if self._returned and self._is_whole_script:
            self._reporter.going_on(replace(self._returned, formed_group=self._groups.were_formed))
        if isinstance(self._ending, Exception) and not hydra_state.lets_errors_through():
            sys.exit(1)
        if self._ending:
            raise self._ending

    def finish(self, ending: BaseException | None) -> BaseException | None:
        """At the script's end, which may be long after the task's. Takes and gives what ends the process."""
        try:
            if self._pruning.explains(ending):
                if self._callbacks:
                    self._callbacks.end_job()
                return None
            if ending and shutdown.exit_code(ending):
                self._reporter.raised(ending)
            elif self._returned is None and (self._assignment.rank == 0 or not self._is_whole_script):
                self._reporter.raised(JobError("the script ended before it came to the task"))
            if self._callbacks:
                self._callbacks.end_job()
            if not self._reporter.failed:
                if self._assignment.rank == 0 and self._assignment.world_size > 1 and self._groups.trained_alone():
                    self._reporter.caution(cautions.TRAINED_ALONE)
                returned = self._returned or Returned(self._assignment.rank, formed_group=False)
                self._reporter.returned(replace(returned, formed_group=self._groups.were_formed))
                self._groups.leave_default()
        except BaseException as error:
            self._reporter.raised(error)
            return error
        return ending

    def overrides_for_plain_run(self) -> list[str]:
        folder = QuotedString(configs.as_literal(self._assignment.job.output_dir), Quote.single).with_quotes()
        own = ["hydra.mode=RUN", f"hydra.run.dir={folder}", "hydra.output_subdir=null"]
        return [*cast(list[str], OmegaConf.to_container(self._config.hydra.overrides.task)), *own]

    def _load(self) -> None:
        """After the script's top level, which would refuse to register a resolver that is there already."""
        assignment, program = self._assignment, self._assignment.program
        own_configs = ConfigStore.instance().repo
        # First and at once: it imports the modules of structured configs, which may register resolvers too.
        hydra_state.singletons().update(pickle.loads(program.singletons))
        # A whole script has registered its own resolvers, with this rank's values.
        wanted = program.resolvers.keys() - (hydra_state.resolvers() if self._is_whole_script else ())
        hydra_state.resolvers().update({name: pickle.loads(program.resolvers[name]) for name in wanted})
        self._config = configs.unpack(assignment.job.config)
        self._context: HydraContext = pickle.loads(program.context)
        hydra_state.fix_now(assignment.start.now)
        if assignment.world_size > 1 or assignment.job.max_restarts:
            resolvers.agree(self._config, assignment, self._reporter)
        if assignment.rank == assignment.world_size - 1:  # the one that differs most from the launcher
            for text in cautions.other_stored_configs(own_configs, ConfigStore.instance().repo):
                self._reporter.caution(text)
        for text in cautions.lacking_state(program.torch_state):
            self._reporter.caution(text)

    def _call(self, task: TaskFunction, config: DictConfig) -> Any:
        pid = os.getpid()
        try:
            self._groups.form_default()
            return task(config)
        except BaseException as error:
            if os.getpid() != pid:
                raise
            self._ending = JobPruned() if self._pruning.explains(error) else error
            if isinstance(self._ending, SystemExit) and not self._ending.code:
                return None
            # At once, not after the callbacks: peers may be waiting in a collective.
            self._reporter.raised(error)
            if isinstance(error, SystemExit):
                raise JobError(f"The task called sys.exit({error.code!r})") from error
            raise

    def _run_as_owner(self, task: TaskFunction) -> JobReturn:
        if isinstance(self._context.callbacks, type):  # they could not be pickled
            self._context.callbacks = self._context.callbacks(self._config)
        if hydra_state.has_callbacks(self._context.callbacks):
            self._callbacks = CallbacksOfRank0(self._context.callbacks, self._reporter)
            self._context.callbacks = cast(Any, self._callbacks)
        return run_job(
            task_function=task,
            config=self._config,
            job_dir_key="hydra.runtime.output_dir",
            job_subdir_key=None,
            hydra_context=self._context,
        )

    def _run_as_peer(self, task: TaskFunction) -> None:
        job = self._assignment.job
        os.makedirs(job.output_dir, exist_ok=True)
        own = copy.deepcopy(self._config)
        OmegaConf.set_readonly(self._config.hydra, True)
        # Hydra 1.4 can restrict what logging and `instantiate` may call.
        allowed = getattr(self._context, "execution_whitelist", None)
        with hydra_state.current_job(self._config), _whitelist(allowed), configs.in_working_directory(self._config):
            _rename_log_files(own.hydra.job_logging, self._assignment.rank)
            configure_log(own.hydra.job_logging, own.hydra.verbose)
            os.environ.update(job.env_set)  # as run_job does on rank 0
            task(configs.drop_hydra_node(own))


def _whitelist(allowed: Any) -> Any:
    if allowed is None:
        return contextlib.nullcontext()
    return hydra.utils.execution_whitelist(allowed, reset=True)  # type: ignore[attr-defined,unused-ignore]


def _rename_log_files(job_logging: Any, rank: int) -> None:
    for handler in ((job_logging or {}).get("handlers") or {}).values():
        if handler and (name := handler.get("filename")) and not str(name).startswith("/dev/"):
            handler.filename = configs.as_literal(str(Path(name).with_suffix(f".rank{rank}{Path(name).suffix}")))
