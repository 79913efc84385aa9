"""The tutorial's order, destroy the group and then free the model, can deadlock under load."""

import os
import sys


def test_200_tutorial_style_jobs_under_load(app):
    app.write(
        """
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(3):
            model(torch.ones(4, 8)).sum().backward()
            optimizer.step()
        dist.destroy_process_group()
        """,
        torch=True,
    )
    load = [app.spawn([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
    try:
        app.start("+x=range(200)", nproc_per_node=2, n_jobs=4, timeout_s=60, grace_s=1).wait()
    finally:
        for run in load:
            run.process.kill()
            run.process.wait()
    assert app.statuses() == ["done"] * 200
