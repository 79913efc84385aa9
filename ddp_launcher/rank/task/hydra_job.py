"""Calling the task as Hydra would. Rank 0 owns the job; the others get the same config, folder and logging."""

import contextlib
import copy
import functools
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn, configure_log, run_job
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.compat.hydra.config_copy import quick_copies
from ddp_launcher.compat.hydra.whitelist import execution_whitelist
from ddp_launcher.compat.torch import recorder
from ddp_launcher.compat.torch.group_hooks import GroupHooks
from ddp_launcher.errors import JobError
from ddp_launcher.program import configs, shutdown
from ddp_launcher.protocol.node import Returned
from ddp_launcher.protocol.rank import Assignment, ProvisionalResult
from ddp_launcher.rank import cautions, lease
from ddp_launcher.rank.metrics.pruning import JobPruned, Pruning
from ddp_launcher.rank.reporter import Reporter
from ddp_launcher.rank.task import resolvers, same_config
from ddp_launcher.rank.task.callbacks import CallbacksOfRank0
from ddp_launcher.rank.task.exceptions import own_error
from ddp_launcher.rank.task.values import describe_value
from ddp_launcher.rank.task.variable_reads import VariableReads


class HydraJob:
    def __init__(
        self,
        assignment: Assignment,
        reporter: Reporter,
        groups: GroupHooks,
        pruning: Pruning,
        after_task: Callable[[], None],
    ) -> None:
        self._pruning, self._after_task = pruning, after_task
        self._assignment, self._reporter, self._groups = assignment, reporter, groups
        self._is_whole_script = bool(assignment.program.script and assignment.program.script.is_whole)
        self._callbacks: CallbacksOfRank0 | None = None
        self._reads = VariableReads(assignment.job.env_set)  # before the script's first line
        self._returned: Returned | None = None
        self._ending: BaseException | None = None  # what the task raised

    def run(self, task: TaskFunction, differing_overrides: set[str]) -> None:
        """Ends as `@hydra.main` would, since tracking libraries learn of a failure from its call of sys.exit."""

        @functools.wraps(task, updated=())
        def supervised(config: DictConfig) -> Any:
            until_task.close()
            return self._call(task, config)

        pid = os.getpid()
        try:
            with self._reads:
                self._load(differing_overrides)
            with contextlib.ExitStack() as until_task:
                until_task.enter_context(quick_copies())
                result = (self._run_as_owner if self._assignment.rank == 0 else self._run_as_peer)(supervised)
            self._returned = None if self._reporter.has_failed else self._pack_result(result)
        except Exception as error:
            if os.getpid() != pid:
                raise
            self._reporter.raised(error)
            self._ending = error if self._ending is None else self._ending
        if os.getpid() == pid:
            self._after_task()  # the script may leave by os._exit
        if self._returned and self._is_whole_script:
            self._reporter.send(ProvisionalResult(replace(self._returned, formed_group=self._groups.were_formed)))
        if isinstance(self._ending, Exception) and not hydra_state.lets_errors_through():
            sys.exit(1)
        if self._ending is not None:
            raise self._ending

    def finish(self, ending: BaseException | None) -> BaseException | None:
        """Reports the rank's result at the script's end, unless it is pruned. Returns the exception to exit with."""
        try:
            if self._is_pruned(ending):
                if self._callbacks:
                    self._callbacks.end_job()
                return None
            if ending is not None and shutdown.exit_code(ending):
                self._reporter.raised(ending)
            elif self._returned is None and (self._assignment.rank == 0 or not self._is_whole_script):
                self._reporter.raised(JobError("the script ended before it came to the task"))
            if self._callbacks:
                self._callbacks.end_job()
            if not self._reporter.has_failed:
                has_peers = self._assignment.rank == 0 and self._assignment.world_size > 1
                if has_peers and self._groups.trained_alone() and not recorder.has_seen_nccl():
                    self._reporter.warn(cautions.TRAINED_ALONE)
                returned = self._returned or Returned(self._assignment.rank, formed_group=False)
                self._reporter.send(replace(returned, formed_group=self._groups.were_formed))
                self._leave_default_group()
        except BaseException as error:
            self._reporter.raised(error)
            return error
        return ending

    def overrides_for_plain_run(self) -> list[str]:
        folder = configs.as_override_value(self._assignment.job.output_dir)
        own = ["hydra.mode=RUN", f"hydra.run.dir={folder}", "hydra.output_subdir=null"]
        return [*cast(list[str], OmegaConf.to_container(self._config.hydra.overrides.task)), *own]

    def _load(self, differing_overrides: set[str]) -> None:
        """Runs after the script's top level, which would fail to register a resolver that is there already."""
        assignment, program = self._assignment, self._assignment.program
        own_configs = ConfigStore.instance().repo
        # Before the resolvers: unpickling imports the modules of structured configs, which may register some too.
        hydra_state.singletons().update(pickle.loads(program.singletons))
        # A whole script has registered its own resolvers, with this rank's values.
        wanted = program.resolvers.keys() - (hydra_state.resolvers() if self._is_whole_script else ())
        hydra_state.resolvers().update({name: pickle.loads(program.resolvers[name]) for name in wanted})
        self._config = configs.unpack(assignment.job.config)
        self._context: HydraContext = pickle.loads(program.context)
        stored = same_config.other_stored_configs(own_configs, ConfigStore.instance().repo, self._config)
        for difference in (*same_config.other_overrides(differing_overrides), *stored):
            if self._reads.names:
                raise JobError(f"the script {difference} here than in the launcher. {same_config.CURE}")
            # As for a random name, which must be one name for all ranks.
            self._reporter.warn(f"The script {difference} each time it runs. All ranks get the launcher's.")
        hydra_state.fix_now(assignment.start.now)
        if assignment.world_size > 1 or assignment.job.max_restarts:
            resolvers.agree(self._config, assignment, self._reporter, self._reads)

    def _call(self, task: TaskFunction, config: DictConfig) -> Any:
        pid = os.getpid()
        try:
            self._form_default_group()
            return task(config)
        except BaseException as error:
            if os.getpid() != pid:
                raise
            self._ending = JobPruned() if self._is_pruned(error) else error
            # Hydra's `run_job` sees a normal return. For `JobPruned` and sys.exit(0), `run` then raises `_ending`.
            if isinstance(self._ending, SystemExit) and not self._ending.code:
                return None
            # Report it now, and not after the callbacks: peers may be waiting in a collective.
            self._reporter.raised(error)
            if isinstance(error, SystemExit):
                raise JobError(f"The task called sys.exit({error.code!r})") from error
            raise

    def _is_pruned(self, ending: BaseException | None) -> bool:
        """A pruned job stays pruned if its clean-up fails, but that error is reported."""
        is_pruned = self._pruning.is_pruned(ending)
        if is_pruned and (error := own_error(ending)) is not None and not self._groups.follows_from_abort(error):
            self._reporter.raised(error)
        return is_pruned

    def _pack_result(self, result: JobReturn | None) -> Returned:
        """Only rank 0 has a `result`."""
        rank, script = self._assignment.rank, self._assignment.program.script
        if result is None:
            return Returned(rank, formed_group=False)
        config = None
        with contextlib.suppress(Exception):  # the task may have put anything into its config
            config = None if result.cfg is None else configs.pack(result.cfg, script)
        return Returned(rank, False, describe_value(result.return_value, script), config)

    def _form_default_group(self) -> None:
        if self._assignment.job.init_process_group:
            from ddp_launcher.compat.torch.group import form_group

            form_group(self._assignment.job.backend, lease.own_device)

    def _leave_default_group(self) -> None:
        """NCCL wants every rank to destroy the group, and the script does not know that it should."""
        dist = sys.modules.get("torch.distributed")
        if self._assignment.job.init_process_group and dist and dist.is_initialized():
            dist.destroy_process_group()

    def _run_as_owner(self, task: TaskFunction) -> JobReturn:
        if isinstance(self._context.callbacks, type):  # the launcher could not pickle them, and sent their class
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
        whitelist = execution_whitelist(self._context)
        with hydra_state.current_job(self._config), whitelist, configs.in_working_directory(self._config):
            _rename_log_files(own.hydra.job_logging, self._assignment.rank)
            configure_log(own.hydra.job_logging, own.hydra.verbose)
            os.environ.update(job.env_set)  # as run_job does on rank 0
            task(configs.drop_hydra_node(own))


def _rename_log_files(job_logging: Any, rank: int) -> None:
    for handler in ((job_logging or {}).get("handlers") or {}).values():
        if handler and (name := handler.get("filename")) and not str(name).startswith("/dev/"):
            handler.filename = configs.as_literal(str(Path(name).with_suffix(f".rank{rank}{Path(name).suffix}")))
