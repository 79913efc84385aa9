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
        repr(read_curves(app.sweep_dir / "0/metrics.jsonl"))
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
        assert read_curves(app.sweep_dir / "0/metrics.jsonl") == {
            "loss": [(0, x), (1, x), (2, x + 1), (3, x + 1), (4, x + 1)]
        }
    assert len((app.sweep_dir / "0/metrics.jsonl").read_text().splitlines()) == 7


def test_a_retry_that_gives_no_steps_keeps_the_best_value_from_before_it(app):
    app.write(
        """
        for loss in (0.5, 0.6) if ATTEMPT else (0.3, 0.1):
            log_metrics({"loss": loss})
        assert ATTEMPT
        """,
        top=LOG,
    )
    search = ["hydra.sweeper.objective=best", "hydra.sweeper.n_trials=1", "+x=interval(0,1)"]
    output = app.run(*SEARCH[:2], *search, max_restarts=1)
    assert read_curves(app.sweep_dir / "0/metrics.jsonl") == {"loss": [(0, 0.3), (1, 0.1), (2, 0.5), (3, 0.6)]}
    assert "with the lowest loss, 0.1:" in output and "objective is a job's best loss." in output, output


def test_nothing_that_a_job_logs_returns_or_raises_harms_the_launcher(app):
    app.write(
        """
        class Broken(Exception):
            def __repr__(self): raise ValueError
            __str__ = __repr__
        log_metrics({"flops": 10**400, "a\\udc80": -(10**5000)})
        if JOB == 0: log_metrics({"loss": 1}, step=10**5000)
        if JOB == 1: raise Broken
        if JOB == 2: raise ValueError("a\\udc80" * 10**5)
        (cycle := []).append(cycle)
        return [10**400, {"loss": 10**5000}, {"a\\udc80": "b\\udc80"}, Broken(), cycle][JOB - 3]
        """,
        top=LOG,
    )
    assert "8 jobs: 5 done, 3 failed" in app.run("+x=range(8)", code=1)
    assert [record["metrics"] for record in app.records()] == [{"flops": "inf", "a\\udc80": "-inf"}] * 8
    assert "Use a whole number from 0" in app.records()[0]["failure"]
    assert "8 jobs: 5 done, 3 failed" in app.status()
    app.spawn([*HYDRA_DDP, "report", app.sweep_dir]).wait()


def test_a_signal_handler_may_log_in_the_middle_of_another_call(app):
    app.write(
        """
        handled, calls = [], 0
        def handler(*_):
            log_metrics({"saved": 1})
            handled.append(True)
            signal.setitimer(signal.ITIMER_REAL, 0.001 * (len(handled) < 50))
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        while len(handled) < 50:
            log_metrics({"loss": 0.1})
            calls += 1
        return calls
        """,
        top=LOG,
    ).run()
    curves = read_curves(app.sweep_dir / "0/metrics.jsonl")
    assert ([len(curves["loss"])], len(curves["saved"])) == (app.values(), 50)


# Each is a job of two ranks. The pruner says no at step 2.
WAYS_TO_LOG = """
    import socket

    def train(logs=lambda: RANK == 0, before_logging=lambda step: None):
        for step in range(100):
            note(step=step)
            before_logging(step)
            if logs():
                log_metrics({"loss": 1}, step)
            dist.all_reduce(torch.ones(1))

    def once_rank_0_has_left(action):
        return lambda step: step == 2 and RANK == 1 and (wait_for(f"left{JOB}"), action())

    def all_log(before_logging=lambda step: None):
        try:
            train(lambda: True, before_logging)
        finally:
            touch(f"left{JOB}")
            log_metrics({"loss": 1}, 3)
            dist.barrier()
            note(finished="barrier")

    def all_log_and_one_is_slow():
        all_log(once_rank_0_has_left(lambda: time.sleep(1.5)))  # longer than a rank that never logs is given

    def peer_writes():
        def write_shard():
            time.sleep(1.5)  # beyond the moment at which the group's connections are closed
            note(finished="shard")
        try:
            train(before_logging=once_rank_0_has_left(write_shard))
        finally:
            touch(f"left{JOB}")

    def both_upload():
        with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as link:
            try:
                train()
            finally:
                touch(f"left{JOB}-{RANK}")
                wait_for(f"left{JOB}-1")  # so rank 1 is not freed from its collective by rank 0's exit
                link.sendall(b"x")
                note(finished="upload")

    def only_rank_0_comes_to_a_barrier():
        try:
            train()
        finally:
            dist.recv(torch.ones(1), 1 - RANK)

    def peer_raises():
        def prune(step):
            if step == 2 and RANK == 1: raise optuna.TrialPruned
        train(lambda: False, prune)

    def save_fails():
        try:
            train()
        finally:
            if RANK == 0: raise OSError("the checkpoint could not be saved")

    def is_done():
        log_metrics({"loss": 1}, 0)
"""


@pytest.mark.matrix
def test_a_pruned_job_is_left_only_in_log_metrics_or_a_collective_and_can_clean_up(app):
    finished = {
        "all_log": ["barrier"] * 2,
        "all_log_and_one_is_slow": ["barrier"] * 2,
        "peer_writes": ["shard"],
        "both_upload": ["upload"] * 2,
        "only_rank_0_comes_to_a_barrier": [],
        "peer_raises": [],
        "save_fails": [],
        "is_done": [],
    }
    task = f"atexit.register(note, at_exit=True); dist.init_process_group('gloo'); globals()[{[*finished]}[JOB]]()"
    app.write(task, top=PRUNER + WAYS_TO_LOG, torch=True)
    output = app.run(
        *SEARCH, "hydra.sweeper.n_trials=8", "+x=interval(0,1)", nproc_per_node=2, n_jobs=4, max_restarts=1, grace_s=100
    )
    assert app.statuses() == ["pruned"] * 7 + ["done"]
    for job, (way, expected) in enumerate(finished.items()):
        assert [note["finished"] for note in app.notes("finished") if note["job"] == job] == expected, way
        logs = "".join(path.read_text() for path in app.sweep_dir.glob(f"{job}/console/*"))
        assert ("Traceback" in logs) == ("could not be saved" in logs) == (way == "save_fails"), logs
    assert app.facts("step") == [0, 1, 2] * 14
    assert len(app.facts("at_exit")) == 16
    assert output.count("was stopping") == output.count("rank 0 raised OSError: the checkpoint could not be") == 1
    assert not list(app.sweep_dir.glob("*/failure.txt"))


def test_a_pruned_rank_that_neither_logs_nor_communicates_is_killed_after_the_grace(app):
    app.write(
        """
        try:
            touch(str(RANK)); wait_for("0", "1")
            time.sleep(3000) if RANK else log_metrics({"loss": 1}, 2)
        finally:
            note()
        """,
        top=PRUNER,
    )
    app.run(*SEARCH, "hydra.sweeper.n_trials=1", "+x=interval(0,1)", nproc_per_node=2, grace_s=2, code=1)
    assert (app.statuses(), app.facts("rank")) == (["pruned"], [0])


# Each trial is one way to use two workers. The pruner says no at step 2.
WORKERS = """
    import multiprocessing, torch.multiprocessing as mp

    def train(index, all_log=True, steps=100, in_group=True):
        if in_group:
            dist.init_process_group("gloo", rank=index, world_size=2)
        try:
            for step in range(steps):
                if all_log or index == 0:
                    log_metrics({"loss": torch.tensor(step + 10 * index)})
                if in_group:
                    dist.all_reduce(torch.ones(1))
                elif index and not all_log:
                    wait_for("never")
        finally:
            if in_group and all_log:
                log_metrics({"saved": 1})
                dist.barrier()
                dist.destroy_process_group()
                note(last_step=step)

    def spawn(method, *arguments):
        mp.start_processes(train, arguments, nprocs=2, start_method=method)

    def twice():
        spawn("fork", True, 1)
        log_metrics({"loss": 1})
        spawn("fork")

    def processes():
        workers = [multiprocessing.Process(target=train, args=(index, True, 2)) for index in range(2)]
        workers.append(multiprocessing.Process(target=log_metrics, args=({"loss": 99},)))
        [worker.start() for worker in workers], [worker.join() for worker in workers]

    WAYS = [
        lambda: spawn("spawn"),
        lambda: spawn("forkserver", True, 2),
        lambda: spawn("fork", False),
        lambda: spawn("fork", False, 100, False),
        twice,
        processes,
    ]
"""


def test_the_workers_of_a_one_rank_job_log_once_and_are_pruned_together(app):
    app.write("WAYS[JOB](); note(went_on=True)", top=PRUNER + WORKERS, torch=True)
    output = app.run(*SEARCH, "hydra.sweeper.n_trials=6", "+x=interval(0,1)", n_jobs=3, grace_s=1000)
    assert app.statuses() == ["pruned", "done", "pruned", "pruned", "pruned", "done"]
    losses = [
        [value for _, value in read_curves(app.sweep_dir / str(job) / "metrics.jsonl")["loss"]] for job in range(6)
    ]
    assert losses == [[0, 1, 2], [0, 1], [0, 1, 2], [0, 1, 2], [0, 1, 0], [0, 1]]
    assert (
        app.records()[0]["metrics"] == {"loss": 2, "saved": 1}
        and "best_value: 1" in (app.sweep_dir / "optimization_results.yaml").read_text()
    )
    assert [note["job"] for note in app.notes("went_on")] == [1, 5]
    assert app.facts("last_step") == [2, 2, 1, 1, 0, 0, 0, 0, 1, 1]
    assert output.count("records nothing in this child") == 1 and "Traceback" not in output
    assert "was stopping" not in output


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
