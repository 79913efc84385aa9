"""A seeded sweep whose jobs raise, die and hang, while its launcher is killed and resumed."""

import os
import random
import signal
from collections import Counter

import pytest

from harness import free_ports, is_free, wait_until

JOBS, SEED = int(os.environ.get("FAULT_JOBS", 60)), int(os.environ.get("FAULT_SEED", 0))
KILLS = 5
CAUSES = {"raise": "raised ValueError", "kill": "was killed by SIGKILL", "hang": "timeout_s=5"}
TASK = """
    fault, always, faulty_rank = PLAN[cfg.x]
    note(x=cfg.x)
    dist.init_process_group("gloo")
    if RANK == faulty_rank and (always or ATTEMPT == 0):
        if fault == "raise": raise ValueError("planned")
        if fault == "kill": os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hang": signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(1000)
    total = torch.tensor(cfg.x + RANK)
    dist.all_reduce(total)
    return total.item()
"""


@pytest.mark.timeout(1800)
def test_fault_run(app):
    chance = random.Random(SEED)
    faults = chance.choices([None, "raise", "kill", "hang"], [75, 10, 10, 5], k=JOBS)
    plan = [(fault, bool(fault) and chance.random() < 0.3, chance.randrange(2)) for fault in faults]
    app.write(TASK, top=f"PLAN = {plan}", torch=True)
    port = free_ports(JOBS)
    limits = {"nproc_per_node": 2, "n_jobs": 4, "max_restarts": 1, "timeout_s": 5, "grace_s": 0.2}
    will_be_done = sum(not always for _, always, _ in plan)
    done = set()

    def done_now():
        return {record["job"] for record in app.records() if record["status"] == "done"}

    for kill_at in [*sorted(chance.sample(range(1, will_be_done * 4 // 5), KILLS)), None]:
        app.forget_notes()
        run = app.start(f"+x=range({JOBS})", resume=True, master_port=port, **limits)
        if kill_at:
            wait_until(lambda n=kill_at: app.notes() and app.statuses().count("done") >= n, timeout_s=600)
            os.killpg(run.process.pid, signal.SIGKILL)
        run.wait(-signal.SIGKILL if kill_at else int(will_be_done < JOBS), timeout_s=600)
        app.assert_nothing_left()
        assert not done & set(app.facts("x")), "a job that was recorded as done ran again"
        assert done <= done_now()
        done = done_now()

    records = app.records()
    assert [record["job"] for record in records] == list(range(JOBS))
    for (fault, always, rank), record in zip(plan, records, strict=True):
        if always:
            assert record["status"] == "failed"
            assert CAUSES[fault] in record["failure"]
            assert fault == "hang" or record["failure"].startswith(f"rank {rank} ")
        else:
            assert (record["status"], record["value"]) == ("done", 2 * record["job"] + 1)
    assert all(map(is_free, range(port, port + JOBS)))
    assert not list(app.sweep_dir.rglob("*.tmp"))
    # torch makes its compiler's cache folder at import, and means it to stay.
    assert not [path for path in (app.folder / "tmp").iterdir() if not path.name.startswith("torchinductor")]
    print(f"\n{JOBS} jobs, faults {dict(Counter(filter(None, faults)))}, {KILLS} kills of the launcher:")
    print(f"{dict(Counter(app.statuses()))} after {sum(record['attempts'] for record in records)} attempts")
