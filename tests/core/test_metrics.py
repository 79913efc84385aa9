"""`log_metrics`, and jobs that are pruned or cancelled."""

import signal

import psutil
import pytest

from ddp_launcher.store.metrics import read_curves
from harness import HYDRA_DDP, wait_until

LOG = "from ddp_launcher import log_metrics\n"
PRUNER = """
    import atexit, optuna
    from ddp_launcher import log_metrics

    class AtStep2(optuna.pruners.BasePruner):
        def prune(self, study, trial):
            return trial.last_step == 2
"""
SEARCH = ["hydra/sweeper=ddp_optuna", "hydra.sweeper.metric=loss", "hydra.sweeper.pruner={_target_:__main__.AtStep2}"]


def test_values_steps_and_ranks(app):
    app.write(
        """
        loss = torch.tensor([0.5 + RANK], requires_grad=True)
        log_metrics({"loss": loss, "count": numpy.int64(3)}, step=torch.tensor(7))
        log_metrics({"loss": float("nan"), "step": 1.5})
        for bad, step in (({"loss": torch.ones(2)}, 0), ({"loss": "0.1"}, 0), (0.3, 0), ({"loss": 1}, -1)):
            try:
                log_metrics(bad, step)
            except (TypeError, ValueError) as error:
                note(refused=str(error))
        return (torch.tensor(0.25), numpy.float32("inf"))
        """,
        top=LOG + "import numpy",
        torch=True,
    ).run(nproc_per_node=2)
    assert (
        repr(read_curves(app.sweep_dir / "0"))
        == "{'loss': [(7, 0.5), (8, nan)], 'count': [(7, 3)], 'step_': [(8, 1.5)]}"
    )
    (record,) = app.records()
    assert (record["metrics"], record["plain_value"]) == ({"loss": "nan", "count": 3, "step_": 1.5}, "[0.25, Infinity]")
    for text, error in zip(("shape (2,)", "is a str", "takes a dict", "step=-1"), app.facts("refused"), strict=True):
        assert text in error


def test_curves_survive_a_kill_and_stay_right_across_retries_and_runs(app):
    app.write(
        """
        for step in range(2 * ATTEMPT, 4 + ATTEMPT):
            log_metrics({"loss": ATTEMPT + cfg.x}, step)
        if ATTEMPT == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        """,
        top=LOG,
    )
    for x in (10, 0):
        app.run(f"+x={x}", max_restarts=1)
        assert read_curves(app.sweep_dir / "0") == {"loss": [(0, x), (1, x), (2, x + 1), (3, x + 1), (4, x + 1)]}
    assert len((app.sweep_dir / "0/metrics.jsonl").read_text().splitlines()) == 7


def test_a_pruned_job_ends_on_all_ranks_however_they_log(app):
    app.write(
        """
        atexit.register(note, at_exit=True)
        how = ["all", "rank 0", "rank 0, barrier", "rank 0, sleeping peer", "raise", "done"][JOB]
        dist.init_process_group("gloo")
        try:
            for step in range(100 if how != "done" else 2):
                touch(f"{JOB}-{RANK}"); wait_for(f"{JOB}-0", f"{JOB}-1")  # both are within `try`
                if RANK and "sleeping" in how:
                    time.sleep(100)
                if how == "raise" and step == 1 and RANK == 1:
                    raise optuna.TrialPruned()
                if RANK == 0 or how == "all":
                    log_metrics({"loss": 1}, step)
                if "sleeping" not in how:
                    dist.all_reduce(torch.ones(1))
        finally:
            note(step=step)
            if how in ("all", "rank 0, barrier"):
                dist.barrier()
                note(together=True)
        """,
        top=PRUNER,
        torch=True,
    )
    output = app.run(
        *SEARCH, "hydra.sweeper.n_trials=6", "+x=interval(0,1)", nproc_per_node=2, max_restarts=1, grace_s=100
    )
    assert app.statuses() == ["pruned"] * 5 + ["done"]
    # In job 2, the barriers meet only if rank 1 happens to be stopped between two collectives.
    assert [note["job"] for note in app.notes("together") if note["job"] != 2] == [0, 0]
    assert app.facts("step")[:2] == [2, 2] and len(app.facts("step")) == len(app.facts("at_exit")) == 12
    logs = "".join(path.read_text() for path in app.sweep_dir.glob("*/console/*"))
    assert "Traceback" not in output + logs and "Error" not in output + logs
    assert not list(app.sweep_dir.glob("*/failure.txt"))


@pytest.mark.parametrize("peer", ["is slow", "waits in a collective", "sleeps"])
def test_a_rank_that_has_logged_along_gets_time_to_come_to_the_call_that_prunes(app, peer):
    app.write(
        """
        dist.init_process_group("gloo")
        try:
            for step in range(100):
                if step == 2 and RANK == 1:
                    wait_for("rank 0 has left")
                    if cfg.peer == "waits in a collective":
                        dist.recv(torch.ones(1), 0)
                    time.sleep(1.5 if cfg.peer == "is slow" else 100)  # longer than a rank that never logs is given
                    note(came=True)
                log_metrics({"loss": 1}, step)
                dist.all_reduce(torch.ones(1))
        finally:
            touch("rank 0 has left")
            note(step=step)
            if cfg.peer == "is slow":
                dist.barrier()
                note(together=True)
        """,
        top=PRUNER,
        config=f"peer: {peer}",
        torch=True,
    )
    grace_s = 12 if peer == "sleeps" else 100
    output = app.run(*SEARCH, "hydra.sweeper.n_trials=1", "+x=interval(0,1)", nproc_per_node=2, grace_s=grace_s, code=1)
    assert (app.statuses(), app.facts("step")) == (["pruned"], [2, 2])
    assert (len(app.notes("came")), len(app.notes("together"))) == ((1, 2) if peer == "is slow" else (0, 0))
    assert "Traceback" not in output + "".join(path.read_text() for path in app.sweep_dir.glob("*/console/*"))


def test_trial_pruned_in_a_grid_is_no_failure_and_is_not_run_again(app):
    app.write("note()\nif JOB: raise optuna.TrialPruned", top="import optuna", after="JOB < 0 or note(after=True)")
    for _ in range(2):
        app.spawn(app.run_command("", "+x=0,1", resume=True)).wait()
    assert app.statuses() == ["done", "pruned"]
    assert app.facts("job") == [0, 0, 1]


def test_cancel(app):
    run = app.write("note(); wait_for('go')").start("+x=range(5)", n_jobs=2)
    app.wait_for_notes(2)
    wait_until(lambda: len(app.records()) == 5)

    def cancel(*jobs, code=0):
        return app.spawn([*HYDRA_DDP, "cancel", app.sweep_dir, *jobs]).wait(code).output

    assert "has no job 9" in cancel(9, code=1)
    cancel(0, 2)
    assert [note["job"] for note in app.wait_for_notes(3)] == [0, 1, 3]
    assert "has ended already: cancelled" in cancel(0)
    cancel()
    run.wait(128 + signal.SIGTERM)
    assert app.statuses() == ["cancelled"] * 5
    assert "nothing was cancelled" in cancel(code=1)
    app.touch("go")
    app.run("+x=range(5)", resume=True)
    assert app.statuses() == ["done"] * 5


def test_a_sweep_with_a_cancelled_job_succeeds(app):
    run = app.write("note(); JOB or wait_for('never')").start("+x=0,1", n_jobs=1)
    app.wait_for_notes(1)
    app.spawn([*HYDRA_DDP, "cancel", app.sweep_dir, "0"]).wait()
    run.wait()
    assert app.statuses() == ["cancelled", "done"]


def test_ranks_can_be_told_apart_in_ps(app):
    run = app.write("note(); wait_for('go')").start(nproc_per_node=2)
    ranks = [psutil.Process(note["pid"]) for note in app.wait_for_notes(2)]
    assert [" ".join(rank.cmdline()).strip() for rank in ranks] == [f"python app.py [job 0 rank {n}]" for n in "01"]
    assert [rank.name() for rank in ranks] == ["python-j0r0", "python-j0r1"]
    app.touch("go")
    run.wait()
