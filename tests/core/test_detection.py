"""From variables and settings to a plan. The last tests start tasks, with an engine's variables set by hand."""

import sys

import pytest


def variables(text):
    return dict(word.split("=", 1) for word in text.split())


ALL_REDUCE = """
    import ddp_launcher
    ranks = ddp_launcher.init()
    total = torch.tensor(1)
    dist.all_reduce(total)
    note(seen=[*ranks, total.item()], alias=os.environ.get("PALS_RANKID"))
"""


def two_tasks(app, text, command):
    runs = [app.spawn(command, variables(text.format(rank=rank, mark=app.mark))) for rank in range(2)]
    return "".join(run.wait().output for run in runs)


def test_pals_tasks_run_one_sweep(app):
    command = app.write(ALL_REDUCE, torch=True).command(local_addr="127.0.0.1")
    app.env["HOME"] = str(app.folder)
    output = two_tasks(app, "PMI_RANK={rank} PMI_SIZE=2 PALS_RANKID={rank} PALS_APID={mark}", command)
    assert "Detected 2 tasks of Cray PALS" in output
    assert (app.facts("seen"), app.facts("alias")) == ([[0, 0, 2, 2], [1, 1, 2, 2]], ["0", "1"])


def test_two_tasks_that_each_see_gpu_0_run_one_job_on_two(app):
    step = (
        "SLURM_JOB_ID={mark} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2 SLURM_PROCID={rank} "
        "SLURM_LOCALID={rank} CUDA_VISIBLE_DEVICES=0 SLURM_TRES_PER_TASK=gres/gpu:1"
    )
    two_tasks(app, step, app.write(ALL_REDUCE, torch=True).command())
    assert app.facts("seen") == [[0, 0, 2, 2], [1, 0, 2, 2]]


def test_init_works_out_the_local_rank_that_plain_pmi_lacks(app):
    app.write(ALL_REDUCE, torch=True)
    two_tasks(app, "PMI_RANK={rank} PMI_SIZE=2 PMI_LOCAL_SIZE=2 PMI_JOBID={mark}", [sys.executable, app.script])
    assert sorted(app.facts("seen")) == [[0, 0, 2, 2], [1, 1, 2, 2]]


@pytest.mark.parametrize("text, code", [("PMIX_RANK=1", 1), ("PET_NNODES=2", 0)])
def test_init_says_when_it_cannot_join_the_others(app, text, code):
    output = app.write(ALL_REDUCE, torch=True).spawn([sys.executable, app.script], variables(text)).wait(code).output
    assert f"{text} shows that this process" in output
    assert "MASTER_ADDR and MASTER_PORT" in output
