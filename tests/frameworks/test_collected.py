"""Scripts that only call their tracker, in real sweeps."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ddp_launcher.store.metrics import read_curves
from harness import BOTH_PATHS
from tracking import PRUNER, SEARCH, go_offline, wandb_runs

TRACKERS = """
    def tracker(name):
        '''A function that logs some values at a step.'''
        folder = HydraConfig.get().runtime.output_dir
        if name == "wandb":
            import wandb
            wandb.init(name=str(JOB))
            return lambda values, step: wandb.log({**values, "note": "text"}, step=step)
        if name == "mlflow":
            import mlflow
            return lambda values, step: mlflow.log_metrics(values, step=step)
        if name == "tensorboardX":
            from tensorboardX import SummaryWriter
        else:
            from torch.utils.tensorboard import SummaryWriter
        writer = SummaryWriter(folder)
        return lambda values, step: [writer.add_scalar(key, torch.tensor(each), step) for key, each in values.items()]
"""


def curves_of(app, job):
    return read_curves(app.sweep_dir / str(job) / "metrics.jsonl")


@BOTH_PATHS
def test_each_tracker_on_two_ranks(app, start_method):
    task = """
        if RANK == 0 or cfg.how.startswith("tensorboard"):
            log = tracker(cfg.how)
            for step in range(3):
                log({"val/loss": 10 * RANK + step}, 5 * step)
            if cfg.how == "wandb":
                sys.modules["wandb"].run.log({"test": {"acc": 0.5}})
            elif cfg.how == "mlflow":
                sys.modules["mlflow"].log_metric("test.acc", 0.5)
        note(loaded=sorted({"wandb", "mlflow", "tensorboardX", "lightning", "transformers"} & sys.modules.keys()))
    """
    top = TRACKERS + "    import torch.utils.tensorboard\n"
    hows = "tensorboard,tensorboardX" + ",wandb,mlflow" * (start_method == "warm")  # those two are never preloaded
    output = (
        go_offline(app)
        .write(task, top=top, torch=True)
        .run(f"+how={hows}", nproc_per_node=2, start_method=start_method)
    )
    assert "Going on without" not in output and app.facts("loaded")[0] == []
    for job, record in enumerate(app.records()):
        more = {"test.acc": [(0, 0.5)]} if job >= 2 else {}
        assert curves_of(app, job) == {"val/loss": [(0, 0), (5, 1), (10, 2)], **more}
        assert record["metrics"]["val/loss"] == 2 and record["collected"] == sorted(record["metrics"])


@pytest.mark.parametrize("how", ["tensorboard", "wandb"])
def test_a_tracker_on_rank_0_prunes_all_ranks_and_keeps_its_files_whole(app, how):
    task = f"""
        dist.init_process_group("gloo")
        log = tracker({how!r}) if RANK == 0 else lambda *_: None
        for step in range(4):
            dist.barrier()
            log({{"other": 1, "val": step}}, step)
        note(finished=True)
    """
    go_offline(app).write(task, top=PRUNER + TRACKERS, torch=True)
    output = app.run(*SEARCH, "hydra.sweeper.metric=val", nproc_per_node=2)
    assert app.statuses() == ["done", "pruned"] and "Traceback" not in output
    assert {note["job"] for note in app.notes("finished")} == {0}
    assert curves_of(app, 1) == {"other": [(0, 1), (1, 1)], "val": [(0, 0), (1, 1)]}
    if how == "wandb":
        assert wandb_runs(app.folder) == [("0", 0), ("1", 0)]
    else:
        assert [each.step for each in EventAccumulator(str(app.sweep_dir / "1")).Reload().Scalars("val")] == [0, 1]


def test_a_scripts_own_values_alone_rank_and_prune(app):
    task = """
        import ddp_launcher
        log = tracker("tensorboard")
        for epoch in range(3):
            for batch in range(3):
                log({"val": -5, "other": 1}, 3 * epoch + batch)
            ddp_launcher.log_metrics({"val": 10 + epoch}, step=epoch)
        log({"val": -5}, 99)
    """
    app.write(task, top=PRUNER + TRACKERS, torch=True)
    output = app.run(*SEARCH, "hydra.sweeper.metric=val", "hydra.sweeper.objective=best")
    assert app.statuses() == ["done", "pruned"] and "pruner is not asked" not in output
    assert [curves_of(app, job)["val"] for job in (0, 1)] == [[(0, 10), (1, 11), (2, 12)], [(0, 10), (1, 11)]]
    assert [(each["metrics"]["val"], each["collected"]) for each in app.records()] == [(12, ["other"]), (11, ["other"])]
    assert "job 0, with the lowest val, 10:" in output


def test_a_script_with_calls_of_its_own_is_ranked_by_a_collected_value_but_not_pruned(app):
    task = """
        import ddp_launcher
        log = tracker("tensorboard")
        for step, value in enumerate([3, 1 + JOB, 4]):
            log({"val": value}, step)
        ddp_launcher.log_metrics({"test": 7})
    """
    app.write(task, top=PRUNER + TRACKERS, torch=True)
    output = app.run(*SEARCH, "hydra.sweeper.metric=val", "hydra.sweeper.objective=best")
    assert app.statuses() == ["done", "done"] and "job 0, with the lowest val, 1:" in output
    assert output.count("The pruner is not asked about val") == 1


def test_a_resume_goes_on_with_the_curve_and_the_setting_turns_collecting_off(app):
    task = """
        log, is_resumed = tracker("tensorboard"), (HERE / "resumed").exists()
        for step in (2, 3) if is_resumed else (0, 1, 2):
            log({"val": step + 10 * is_resumed}, step)
        assert is_resumed
    """
    app.write(task, top=TRACKERS, config="collects: true", torch=True).run(
        "collects=true,false", code=1, collect_metrics="${collects}"
    )
    app.touch("resumed")
    app.run("collects=true,false", resume=True, collect_metrics="${collects}")
    assert [curves_of(app, job) for job in (0, 1)] == [{"val": [(0, 0), (1, 1), (2, 12), (3, 13)]}, {}]


@pytest.mark.parametrize("start, workers", [("spawn", 1), ("fork", 2)])
def test_the_workers_of_mp_spawn(app, start, workers):
    top = """
    def work(index, folder):
        from torch.utils.tensorboard import SummaryWriter
        writer = SummaryWriter(f"{folder}/{index}")
        for step in range(3):
            writer.add_scalar("val", 10 * index + step, step)
            writer.add_scalar("other", step, step)
    """
    task = f"torch.multiprocessing.start_processes(work, (str(HERE / str(JOB)),), {workers}, start_method={start!r})"
    is_search = start == "fork"  # new interpreters are slow to start, and ask the pruner in the same way
    app.write(task, top=PRUNER + top, torch=True).run(*[*SEARCH, "hydra.sweeper.metric=val"] * is_search)
    if is_search:
        assert app.statuses() == ["done", "pruned"] and curves_of(app, 1)["val"] == [(0, 0), (1, 1)]
    assert curves_of(app, 0) == {name: [(0, 0), (1, 1), (2, 2)] for name in ("val", "other")}


def test_a_source_that_breaks_does_not_fail_the_job(app):
    task = """
        from ddp_launcher.rank.metrics.collector import Collector
        Collector.add = lambda *_: 1 / 0
        tracker("tensorboard")({"val": 1}, 0)
    """
    output = app.write(task, top=TRACKERS, torch=True).run("+x=0,1")
    assert output.count("Going on without collected metrics: ZeroDivisionError") == 1


def test_silent_optimizer_steps_are_progress_and_can_be_compiled(app):
    task = """
        weight = torch.nn.Parameter(torch.ones(1))
        weight.grad, optimizer = torch.ones(1), torch.optim.SGD([weight], 0.1)
        if cfg.compiled:
            torch.compile(lambda: optimizer.step(), backend="eager")()
            return
        began, progress_at = time.time(), 0
        while progress_at < began + 2:
            optimizer.step()
            time.sleep(0.01)
            records = [json.loads(path.read_text()) for path in HERE.glob("sweep/.ddp/jobs/*.json")]
            progress_at = max(each["progress_at"] for each in records if each["job"] == JOB)
    """
    app.write(task, torch=True).run("+compiled=false,true", stall_s=4)
    assert not (app.sweep_dir / "0/metrics.jsonl").exists()
