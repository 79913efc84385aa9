"""A seeded sweep whose jobs meet every kind of trouble, while its launcher is killed and resumed."""

import contextlib
import fcntl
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
MOST_DISTRIBUTED = 800  # the other jobs are empty, and have one rank
WEIGHTS = {"none": 8, "raise": 3, "kill": 3, "hang": 1, "prune": 1, "cancel": 1, "supervisor": 1, "fork server": 1}
CAUSES = {"raise": "raised ValueError", "kill": "was killed by SIGKILL", "hang": "timeout_s=8"}
TOP = """
    import fcntl, subprocess, psutil
    PLAN = {int(x): step for x, step in json.loads((HERE / "plan.json").read_text()).items()}
    OmegaConf.register_new_resolver("ranks", lambda x: 2 if x in PLAN else 1)
    OmegaConf.register_new_resolver("limit", lambda x: 8 if x in PLAN and PLAN[x][0] == "hang" else 200)
"""
CONFIG = "{x: 0, hydra: {launcher: {nproc_per_node: '${ranks:${x}}', timeout_s: '${limit:${x}}'}}}"
TASK = """
    note(x=cfg.x)
    print("x" * 3000)  # so that a console that nobody reads is soon full
    if cfg.x not in PLAN:
        return 2 * cfg.x + 1
    fault, always, faulty_rank = PLAN[cfg.x]
    dist.init_process_group("gloo")
    if RANK == faulty_rank and (always or ATTEMPT == 0):
        if fault == "raise": raise ValueError("planned")
        if fault == "kill": os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hang": signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(1000)
        if fault == "prune": import optuna; raise optuna.TrialPruned
        if fault == "cancel":
            subprocess.run([sys.executable, "-m", "ddp_launcher", "cancel", HERE / "sweep", str(JOB)]); time.sleep(1000)
        with open(HERE / "plan.json") as turn:
            fcntl.flock(turn, fcntl.LOCK_SH)
            for helper in psutil.Process().parents():
                if helper.name() == "ddp-" + fault.replace(" ", ""): helper.suspend()
    total = torch.tensor(cfg.x + RANK)
    dist.all_reduce(total)
    return total.item()
"""


def expected_status(fault, always):
    return {"prune": "pruned", "cancel": "cancelled"}.get(fault, "failed" if always and fault in CAUSES else "done")


@pytest.mark.timeout(3600)
def test_fault_run(app):
    chance = random.Random(SEED)
    distributed = chance.sample(range(JOBS), min(JOBS, MOST_DISTRIBUTED))
    faults = [*WEIGHTS, *chance.choices(list(WEIGHTS), list(WEIGHTS.values()), k=JOBS)]
    plan = {
        x: (fault, chance.random() < 0.3, chance.randrange(2)) for x, fault in zip(distributed, faults, strict=False)
    }
    app.file("plan.json", json.dumps(plan))
    app.write(TASK, top=TOP, config=CONFIG, torch=True)
    expected = [expected_status(*plan.get(x, ("none", False))[:2]) for x in range(JOBS)]
    finished = set()

    def has_begun(x):
        with contextlib.suppress(FileNotFoundError), open(app.folder / "notes.jsonl", "rb") as notes:
            notes.seek(max(0, os.fstat(notes.fileno()).st_size - 4000))
            return any(int(number) >= x for number in re.findall(rb'"x": (\d+)', notes.read()))

    for number, kill_at in enumerate([*sorted(chance.sample(range(1, JOBS * 4 // 5), KILLS)), None]):
        app.forget_notes()
        command = app.command(f"x=range({JOBS})", resume=True, n_jobs=4, max_restarts=1, grace_s=1)
        run = app.spawn(command, **({"stdout": subprocess.PIPE} if number % 2 else {}))
        with run.process, open(app.folder / "plan.json") as turn:
            if kill_at:
                wait_until(lambda x=kill_at: has_begun(x), timeout_s=1800)
                # Ranks stop no helper from here on: once the launcher is dead, nobody is left to resume one.
                fcntl.flock(turn, fcntl.LOCK_EX)
                os.killpg(run.process.pid, signal.SIGKILL)
            run.wait(-signal.SIGKILL if kill_at else int("failed" in expected), timeout_s=1800)
            app.assert_nothing_left()
        assert not finished & set(app.facts("x")), "a job that was recorded as finished ran again"
        before, finished = finished, {each["job"] for each in app.records() if each["status"] in ("done", "pruned")}
        assert before <= finished

    records = app.records()
    assert [(record["job"], record["status"]) for record in records] == list(enumerate(expected))
    for record in records:
        assert record["value"] == (2 * record["job"] + 1 if record["status"] == "done" else None)
        if record["status"] == "failed":
            fault, _, rank = plan[record["job"]]
            assert CAUSES[fault] in record["failure"]
            assert fault == "hang" or record["failure"].startswith(f"rank {rank} ")
    assert not list(app.sweep_dir.rglob("*.tmp"))
    # torch makes its compiler's cache folder at import, and means it to stay.
    assert not [path for path in (app.folder / "tmp").iterdir() if not path.name.startswith("torchinductor")]
    print(f"\n{JOBS} jobs, faults {dict(Counter(step[0] for step in plan.values()))}, {KILLS} kills of the launcher:")
    print(f"{dict(Counter(app.statuses()))} after {sum(record['attempts'] for record in records)} attempts")
