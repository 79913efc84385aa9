"""A seeded sweep whose jobs meet every kind of trouble while its launcher is killed and resumed.

Afterwards a search with a pruner uses the same folder for other configs.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import random
import re
import signal
import subprocess
from collections import Counter

import pytest

from harness import wait_until

JOBS, SEED = int(os.environ.get("FAULT_JOBS", 60)), int(os.environ.get("FAULT_SEED", 0))
KILLS = 5
# Most jobs are empty and have one rank, since a job with a process group costs three times as much.
DISTRIBUTED, SIGNALLED_ALONE, TRIALS = min(JOBS * 5 // 6, 600), JOBS // 20, max(8, JOBS // 100)
SIGNALS = ["SIGTERM", "SIGINT", "SIGUSR1", "SIGTERM without a handler"]
WEIGHTS = {"none": 6, "raise": 3, "kill": 3, "hang": 1, "prune": 2, "cancel": 1, "supervisor": 1, "fork server": 1}
WEIGHTS.update(dict.fromkeys(SIGNALS, 1))
CAUSES = {"raise": "raised ValueError", "kill": "was killed by SIGKILL", "hang": "timeout_s=8"}
TOP = """
    import fcntl, hashlib, subprocess, psutil
    from ddp_launcher import log_metrics

    def plan(x):
        with open(HERE / "plan.jsonl") as file:  # lines of one length, so that a job reads only its own
            file.seek(80 * x)
            return json.loads(file.readline())

    OmegaConf.register_new_resolver("ranks", lambda x: plan(x)["ranks"])
    OmegaConf.register_new_resolver("limit", lambda x: 8 if plan(x)["fault"] == "hang" else 200)

    def save(owner):
        # Slowly and in place, so that a stop at a bad moment tears it.
        path = Path(HydraConfig.get().runtime.output_dir, f"shard{RANK}")
        data = owner.encode() + b" " + os.urandom(500).hex().encode()
        with open(path, "wb", buffering=0) as file:
            for piece in (data[:500], data[500:], hashlib.sha256(data).digest()):
                file.write(piece)
                touch(f"saving/{JOB}-{RANK}-{os.getppid()}")
                time.sleep(0.02)

    def wait_until_peer_saves():
        wait_for(f"saving/{JOB}-{1 - RANK}-{os.getppid()}")

    def trial():
        assert not Path(HydraConfig.get().runtime.output_dir, f"shard{RANK}").exists(), "another config's checkpoint"
        dist.init_process_group("gloo")
        if RANK == 0:
            wait_until_peer_saves()
        else:
            save(f"trial{JOB}")
        try:
            if RANK == 0 or JOB % 4 < 2:
                for step in range(2):  # a trial is not pruned at its last step
                    log_metrics({"loss": 9 * (JOB % 2)}, step=step)
            dist.barrier()
        finally:
            if RANK == 0: save(f"trial{JOB}")

    def signalled(x, fault, is_faulty, ranks):
        got = []
        for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            signal.signal(signum, lambda *_: got.append(True))
        if ranks > 1: dist.init_process_group("gloo")
        if is_faulty:
            if "without" in fault:
                save(f"job{x}")
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), getattr(signal, fault.split()[0]))
        while not got: time.sleep(0.01)
        save(f"job{x}")
        return -1

    def job(x, fault, always, rank, ranks):
        if fault.startswith("SIG") and (always or not (HERE / "last run").exists()):
            return signalled(x, fault, RANK == rank, ranks)
        if ranks == 1:
            return 2 * x + 1
        dist.init_process_group("gloo")
        if fault in ("none", "prune"): save(f"job{x}") if RANK != rank else wait_until_peer_saves()
        if RANK == rank and (always or ATTEMPT == 0):
            if fault == "raise": raise ValueError("planned")
            if fault == "kill": os.kill(os.getpid(), signal.SIGKILL)
            if fault == "hang": signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(1000)
            if fault == "prune": import optuna; raise optuna.TrialPruned
            if fault == "cancel":
                subprocess.run([sys.executable, "-m", "ddp_launcher", "cancel", HERE / "sweep", str(JOB)])
                time.sleep(1000)
            with open(HERE / "plan.jsonl") as turn:
                fcntl.flock(turn, fcntl.LOCK_SH)
                for helper in psutil.Process().parents():
                    if helper.name() == "ddp-" + fault.replace(" ", ""): helper.suspend()
        total = torch.tensor(x + RANK)
        dist.all_reduce(total)
        return total.item()
"""
CONFIG = "{x: 0, hydra: {launcher: {nproc_per_node: '${ranks:${x}}', timeout_s: '${limit:${x}}'}}}"
TASK = """
    if "lr" in cfg:
        return trial()
    note(x=cfg.x)
    print("x" * 3000)  # so that a console that nobody reads is soon full
    return job(cfg.x, **plan(cfg.x))
"""
SEARCH = [
    "hydra/sweeper=ddp_optuna",
    "+lr=interval(0,1)",
    f"hydra.sweeper.n_trials={TRIALS}",
    "hydra.sweeper.metric=loss",
    "++hydra.sweeper.pruner={_target_:optuna.pruners.ThresholdPruner,upper:1}",
]


def make_plan(chance):
    faults = [*WEIGHTS, *chance.choices(list(WEIGHTS), list(WEIGHTS.values()), k=JOBS)][:DISTRIBUTED]
    jobs = [(fault, 2) for fault in faults] + [(chance.choice(SIGNALS), 1) for _ in range(SIGNALLED_ALONE)]
    jobs += [("none", 1)] * (JOBS - len(jobs))
    chance.shuffle(jobs)
    return [
        {"fault": fault, "always": chance.random() < 0.3, "rank": chance.randrange(ranks), "ranks": ranks}
        for fault, ranks in jobs
    ]


def expected_status(step):
    if step["always"] and step["fault"] in (*CAUSES, *SIGNALS):
        return "failed" if step["fault"] in CAUSES else "interrupted"
    return {"prune": "pruned", "cancel": "cancelled"}.get(step["fault"], "done")


def owner_of(shard):
    """Fails if the checkpoint is torn."""
    content = shard.read_bytes()
    assert hashlib.sha256(content[:-32]).digest() == content[-32:], f"{shard} is torn"
    return content.split()[0].decode()


def check_records(app, plan):
    """What has to hold after every run, killed or not. Returns the whole checkpoints of ended jobs."""
    shards = []
    for record in app.records():
        x, status = record["job"], record["status"]
        step = plan[x]
        assert record["value"] == (2 * x + 1 if status == "done" else None), record
        if status == "interrupted":
            assert step["fault"] in SIGNALS, record
            savers = range(step["ranks"])
        else:
            has_saved = status in ("done", "pruned") and step["ranks"] == 2 and step["fault"] in ("none", "prune")
            savers = [1 - step["rank"]] * has_saved
        for rank in savers:
            shards.append(app.sweep_dir / record["folder"] / f"shard{rank}")
            assert owner_of(shards[-1]) == f"job{x}"
    return shards


def has_begun(app, x):
    with contextlib.suppress(FileNotFoundError), open(app.folder / "notes.jsonl", "rb") as notes:
        notes.seek(max(0, os.fstat(notes.fileno()).st_size - 4000))
        return any(int(number) >= x for number in re.findall(rb'"x": (\d+)', notes.read()))


def use_the_folder_again(app, plan, old_shards):
    kept = {shard.read_bytes() for shard in old_shards if plan[int(owner_of(shard)[3:])]["fault"] not in SIGNALS}
    app.start(*SEARCH, nproc_per_node=2, timeout_s=200, n_jobs=4, grace_s=10).wait(timeout_s=1800)
    trials = [record for record in app.records() if record.get("trial")]
    assert [(each["job"], each["status"]) for each in trials] == [
        (num, "pruned" if num % 2 else "done") for num in range(TRIALS)
    ]
    for record in trials:
        shards = sorted((app.sweep_dir / record["folder"]).glob("shard*"))
        assert list(map(owner_of, shards)) == [f"trial{record['job']}"] * 2
    found = Counter(shard.read_bytes() for shard in app.sweep_dir.rglob("shard*"))
    assert all(found[content] == 1 for content in kept), "a finished job's checkpoint is lost or doubled"


@pytest.mark.timeout(3600)
def test_fault_run(app):
    chance = random.Random(SEED)
    plan = make_plan(chance)
    app.file("plan.jsonl", "".join(json.dumps(step, separators=",:").ljust(79) + "\n" for step in plan))
    (app.folder / "saving").mkdir()
    app.write(TASK, top=TOP, config=CONFIG, torch=True)
    expected = list(map(expected_status, plan))
    finished = set()

    for number, kill_at in enumerate([*sorted(chance.sample(range(1, JOBS * 4 // 5), KILLS)), None]):
        app.forget_notes()
        if kill_at is None:
            app.touch("last run")
        command = app.command(f"x=range({JOBS})", resume=True, n_jobs=4, max_restarts=1, grace_s=3)
        run = app.spawn(command, **({"stdout": subprocess.PIPE} if number % 2 else {}))
        with run.process, open(app.folder / "plan.jsonl") as turn:
            if kill_at:
                wait_until(lambda x=kill_at: has_begun(app, x), timeout_s=1800)
                # Ranks stop no helper from here on: once the launcher is dead, nobody is left to resume one.
                fcntl.flock(turn, fcntl.LOCK_EX)
                os.killpg(run.process.pid, signal.SIGKILL)
            run.wait(-signal.SIGKILL if kill_at else int(bool({"failed", "interrupted"} & {*expected})), timeout_s=1800)
            app.assert_nothing_left()
        assert not finished & set(app.facts("x")), "a job that was recorded as finished ran again"
        before, finished = finished, {each["job"] for each in app.records() if each["status"] in ("done", "pruned")}
        assert before <= finished
        shards = check_records(app, plan)

    records = app.records()
    assert [(record["job"], record["status"]) for record in records] == list(enumerate(expected))
    for record in records:
        if record["status"] == "failed":
            step = plan[record["job"]]
            assert CAUSES[step["fault"]] in record["failure"]
            assert step["fault"] == "hang" or record["failure"].startswith(f"rank {step['rank']} ")
    print(f"\n{JOBS} jobs, faults {dict(Counter(step['fault'] for step in plan))}, {KILLS} kills of the launcher:")
    print(f"{dict(Counter(expected))} after {sum(record['attempts'] for record in records)} attempts")

    use_the_folder_again(app, plan, shards)
    print(f"Then {TRIALS} trials in the same folder. All {len(shards) + 2 * TRIALS} checkpoints are whole.")
    assert not list(app.sweep_dir.rglob("*.tmp"))
    # torch makes its compiler's cache folder at import, and means it to stay.
    assert not [path for path in app.tmp.iterdir() if not path.name.startswith("torchinductor")]
