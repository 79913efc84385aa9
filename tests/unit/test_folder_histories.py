"""Random sequences of run, interrupt, cancel, edit, resume, rerun and clean on one folder. None may cost a result.

The records, plans, moves, searches and commands are the real ones; the ranks are not. `make histories` runs many more.
"""

import argparse
import contextlib
import io
import itertools
import os
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import optuna
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from omegaconf import OmegaConf

from ddp_launcher.cli import clean
from ddp_launcher.errors import JobError, LauncherError
from ddp_launcher.history.earlier import EarlierRuns
from ddp_launcher.history.plan import Planner
from ddp_launcher.history.replacing import replace_jobs
from ddp_launcher.lifecycle import StopReason
from ddp_launcher.results.means import average, own_keys
from ddp_launcher.results.rows import SweepJobs, tabulate
from ddp_launcher.search import results_file
from ddp_launcher.search.cells import CellSetup
from ddp_launcher.search.final_round import FinalRound
from ddp_launcher.search.searches import Searches
from ddp_launcher.search.space import SearchSpace
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.store.records import read_stored
from ddp_launcher.store.sweep_info import SweepInfo
from fake_search import read_settings
from fake_sweep import HANG, FakeConfigs, fake_sweep

GRIDS = st.lists(st.sampled_from("1234"), min_size=1, max_size=3, unique=True)
# What happens to the job that starts first, second and so on.
TROUBLES = st.none() | st.tuples(st.integers(0, 4), st.sampled_from([StopReason.INTERRUPT, StopReason.CANCEL, "fail"]))


class EditedConfigs(FakeConfigs):
    def __init__(self, sweep_dir, edit):
        super().__init__(sweep_dir)
        self.edit = edit

    def compose(self, given, num, folder=None):
        job = super().compose(given, num, folder)
        return replace(job, fingerprint=f"{self.edit}{job.fingerprint}")


class Folder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.dir = Path(tempfile.mkdtemp()).resolve() / "sweep"
        self.edit, self.command, self.tokens = 0, None, itertools.count()
        self.results = {}  # by record id: its config, its value, and what its model must hold
        self.notes = 0  # how many files the user has put into jobs' folders
        self.mix_ups, self.finished_now = [], []

    def teardown(self):
        shutil.rmtree(self.dir.parent)

    def task(self, trouble, sweep):
        starts = itertools.count()

        def train(config, folder):
            name, model = f"{self.edit} {sorted(config.items())}", Path(folder, "model")
            if model.exists() and not model.read_text().startswith(name):
                self.mix_ups.append((name, model.read_text()))
            if not sweep().settings.resume or sweep().folder.earlier.fresh_run:  # as under `python`, it trains anew
                for record in read_stored(self.dir).records:
                    if self.dir / record.folder == model.parent and record.id in self.results:
                        self.results[record.id][2] = name
            model.parent.mkdir(parents=True, exist_ok=True)
            model.write_text(f"{name} {(token := next(self.tokens))}")
            os.utime(model, (time.time(),) * 2)  # the kernel's own clock for files is too coarse for so short a job
            time.sleep(0.001)
            if trouble and next(starts) == trouble[0]:
                assert trouble[1] != "fail"
                sweep().stop(trouble[1], "The test")
                yield HANG
            self.finished_now.append(token)
            return abs(float(config["x"]) - 2.2) + token / 1e4

        return train

    def start(self, command, trouble, *, resume):
        self.command, self.finished_now, before = command, [], self.standing()
        is_search, configs = isinstance(command, int), EditedConfigs(self.dir, self.edit)
        if not is_search:
            dry = Planner(EarlierRuns(self.dir, resume=resume), configs, SweepSettings(resume=resume))
            dry.expect(batch := {num: [f"x={x}"] for num, x in enumerate(command)})
            listed = [dry.plan(given, num) for num, given in batch.items()]
        with fake_sweep(self.dir, self.task(trouble, lambda: sweep), configs=configs, resume=resume) as sweep:
            sweep.folder.info = SweepInfo(directions=["minimize"], objective="auto") if is_search else SweepInfo()
            if is_search:
                self.search(sweep, n_trials=command)
            else:
                sweep.planner.expect(batch)
                for planned in [sweep.planner.plan(given, num) for num, given in batch.items()]:
                    sweep.submit(planned)
                list(iter(sweep.next_event, None))
            if not sweep.stop_signal and all(record.attempts for record in sweep.records):
                sweep.folder.note_all_started()
        if not (is_search or trouble):
            assert sweep.node.started == [each.job.num for each in listed if not each.is_kept], "as a dry run said"
        if not self.finished_now and not resume:
            assert self.standing() == before, "a run without a result displaces nothing"
        if not self.finished_now and trouble and trouble[0] == 0 and sweep.node.started and before[1]:
            assert self.standing()[1] or self.is_edited_back(), "nor does a resume lose the winner"
        return sweep.node.started

    def is_edited_back(self):
        """Then the resume has kept older results in place of newer ones, and the final round has to follow."""
        return bool(SweepJobs.read(self.dir, is_live=False).winners[0].withheld) and self.has_edited

    def search(self, sweep, n_trials):
        chosen = read_settings(n_trials=n_trials, n_jobs=1, seed=self.draws, finalists=2, final_params={"seed": "8,9"})
        space = SearchSpace(["+x=interval(0,4)", "+seed=0"])
        cell = CellSetup((), chosen, space, FinalRound(chosen, space, {}.get))
        search = Searches(sweep, [cell], sweep.planner.plan, sweep.configs.compose)
        search.run()
        search.save_results()

    def standing(self):
        """The table's results, and the winner's."""
        if not self.dir.exists():
            return set(), []
        sweep = SweepJobs.read(self.dir, is_live=False)
        winner = [record.id for each in sweep.winners[0].best for record in each.records]
        return {record.id for record in sweep.table.jobs if record.has_result}, winner

    @initialize(command=GRIDS | st.integers(2, 3), trouble=TROUBLES)
    def first_run(self, command, trouble):
        self.draws, self.has_edited = 0, False
        self.start(command, trouble, resume=False)

    @rule(command=GRIDS | st.integers(2, 3), trouble=TROUBLES, draws=st.integers(0, 1))
    def run(self, command, trouble, draws):
        self.draws = draws
        self.start(command, trouble, resume=False)

    @rule(trouble=TROUBLES, grid=GRIDS, grows=st.booleans())
    def resume(self, trouble, grid, grows):
        command = (self.command + 1 if isinstance(self.command, int) else grid) if grows else self.command
        self.start(command, trouble, resume=True)
        if not trouble:
            assert self.start(command, None, resume=True) == [], "a finished sweep has nothing left to run"
            assert not isinstance(command, int) or self.standing()[1] or not self.results

    @rule()
    def edit_the_config(self):
        self.edit, self.has_edited = 1 - self.edit, True

    @precondition(lambda self: self.results)
    @rule(pick=st.integers(0, 9), replaces=st.booleans())
    def rerun(self, pick, replaces):
        sweep = SweepJobs.read(self.dir, is_live=False)
        done = [record for record in sweep.table.jobs if record.has_result]
        old = done[pick % len(done)]
        folder, configs = self.dir / f"reruns/{old.job}-{next(self.tokens)}", EditedConfigs(self.dir, self.edit)
        configs.subdir, edit, self.edit = str(folder), self.edit, int(old.fingerprint[0])
        with fake_sweep(folder, self.task(None, lambda: rerun), configs=configs) as rerun:
            rerun.submit(rerun.planner.plan(old.overrides, old.job))
            rerun.next_event()
        self.edit = edit
        if replaces:
            replace_jobs(self.dir, folder, {old.job: old.id}, [])
            results_file.refresh(self.dir)
            if old in sweep.table.contenders and sweep.table.final_runs:
                assert not self.standing()[1], "the finalists were chosen by a value that no longer holds"

    @precondition(lambda self: self.results)
    @rule(keep=st.integers(1, 3), by_value=st.booleans(), pick=st.integers(0, 9))
    def clean(self, keep, by_value, pick):
        records = [record for record in read_stored(self.dir).records if record.attempts]
        time.sleep(0.002)
        (note := self.dir / records[pick % len(records)].folder / f"note{self.notes}").touch()
        os.utime(note, (time.time(),) * 2)
        self.notes += 1
        had = {record for record in records if (self.dir / record.folder / "model").exists()}
        clean.add_arguments(parser := argparse.ArgumentParser())
        words = [str(self.dir), "--keep", str(keep), "--yes", *["--sort", "value"] * by_value]
        with contextlib.suppress(LauncherError, JobError), contextlib.redirect_stdout(io.StringIO()):
            clean.execute(parser.parse_args(words))
        lost = {record.id for record in had if not (self.dir / record.folder / "model").exists()}
        results, winner = self.standing()
        replaced = {earlier for record in records if record.has_result for earlier in record.replaces}
        for record in (record for record in records if record.id in lost - replaced):
            has_ended = record.has_result or (record.trial and not record.is_final_run and record.status == "failed")
            assert has_ended, "a resume would run it"
            assert by_value or record.id not in winner
            better = [each for each in records if each.id in results and (each.value <= (record.value or 99))]
            assert len(better) >= keep + record.has_result * (record.id in results) or any(
                each.is_final_run for each in records
            )
        for record_id in lost & self.results.keys():
            self.results[record_id][2] = None

    @invariant()
    def no_result_or_file_is_lost(self):
        stored = {record.id: record for record in read_stored(self.dir).records}
        for record in stored.values():
            if record.has_result and record.id not in self.results:
                model = (self.dir / record.folder / "model").read_text()
                self.results[record.id] = [record.fingerprint, record.value, model]
        for record_id, (fingerprint, value, model) in self.results.items():
            record = stored[record_id]
            assert (record.status, record.fingerprint, record.value) == ("done", fingerprint, value)
            assert model is None or (self.dir / record.folder / "model").read_text().startswith(model)
        assert len(list(self.dir.rglob("note*"))) == self.notes and not self.mix_ups

    @invariant()
    def the_table_has_each_result_or_its_successor_and_the_file_names_its_winner(self):
        on_disk = {path: path.read_bytes() for path in self.dir.glob(".ddp/jobs/*")}
        sweep = SweepJobs.read(self.dir, is_live=False)
        grid = [record for record in (*sweep.table.jobs, *sweep.table.superseded) if not record.trial]
        shown = [record for record in grid if record in sweep.table.jobs]
        assert sorted(each.overrides[0] for each in shown if each.has_result) == sorted(
            {each.overrides[0] for each in grid if each.has_result}
        )
        assert len({each.job for each in shown}) == len({(each.job, each.overrides[0]) for each in shown})
        if any(record.trial for record in sweep.table.contenders):
            file = self.dir / "optimization_results.yaml"
            named = list(OmegaConf.load(file).best_jobs) if file.exists() else []
            assert named == [job for each in sweep.winners[0].best for job in each.jobs]
            if over := own_keys(results := tabulate([sweep])):
                starred = [group.cells["jobs"] for group in average(results, over).groups if group.cells["best"]]
                assert starred == [named] * bool(named), "the table of means has the same winner"
        assert on_disk == {path: path.read_bytes() for path in self.dir.glob(".ddp/jobs/*")}


def test_a_finalist_whose_repeated_run_fails_wins_nowhere():
    folder = Folder()
    folder.first_run(command=2, trouble=None)
    folder.no_result_or_file_is_lost()
    folder.rerun(pick=0, replaces=True)
    folder.resume(trouble=(1, "fail"), grid=[], grows=False)
    folder.no_result_or_file_is_lost()
    assert [record_id[0] for record_id in folder.standing()[1]] == ["4", "5"]
    folder.the_table_has_each_result_or_its_successor_and_the_file_names_its_winner()
    folder.clean(keep=1, by_value=False, pick=0)
    folder.teardown()


TestFolder = Folder.TestCase
TestFolder.settings = settings(
    max_examples=int(os.environ.get("SEQUENCES", 25)),
    stateful_step_count=8,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
