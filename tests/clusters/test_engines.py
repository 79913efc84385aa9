"""One command under each engine: one sweep, in which each job is one group with one folder."""

import re
import shlex
import sys
import time

import pytest

from harness import ROOT, settings, wait_until

TOP = "X, SIZE = os.environ.get('X'), int(os.environ.get('WORLD_SIZE', 0))"
ALL_REDUCE = """
    dist.is_initialized() or dist.init_process_group("gloo")
    tensor = torch.tensor(cfg.x * (RANK + 1))
    dist.all_reduce(tensor)
    total = tensor.item()
"""
NOTE_PLACE = """
    import socket
    for name in ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"):
        assert int(os.environ.get(name, RANK)) == RANK, name
    for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS"):
        assert int(os.environ.get(name, SIZE)) == SIZE, name
    note(total=total, host=socket.gethostname(), folder=HydraConfig.get().runtime.output_dir, x=X,
         store=[socket.gethostbyname(os.environ["MASTER_ADDR"]), os.environ["MASTER_PORT"]])
"""
TWO_HOSTS = ["node1", "node1", "node2", "node2"]
SINGLE_RUN = [sys.executable, ROOT / "examples/clusters/single_run.py"]


def sweep(app, forms_group=True, **launcher_settings):
    """A group costs each node another import of torch, so only one test of each engine forms one."""
    task = (ALL_REDUCE if forms_group else "\n    total = cfg.x * sum(range(SIZE + 1))") + NOTE_PLACE
    app.write(task, top=TOP, torch=forms_group)
    return app.command("+x=1,10", "+hydra.job.env_set.X=x${x}", **launcher_settings)


def assert_swept(app, hosts, in_order=True):
    size = len(hosts)
    total = size * (size + 1) // 2
    assert app.facts("total") == [total] * size + [10 * total] * size
    assert app.facts("x") == ["x1"] * size + ["x10"] * size
    assert (app.facts("host") == hosts * 2) if in_order else (sorted(app.facts("host")) == sorted(hosts * 2))
    assert app.facts("folder") == [str(app.sweep_dir / job) for job in "01" for _ in hosts]
    stores = app.facts("store")
    assert stores == [stores[0]] * size + [stores[-1]] * size
    assert len(set(hosts)) == 1 or not stores[0][0].startswith("127.")
    assert app.statuses() == ["done", "done"]


def assert_example_ran(output):
    sums = sorted(re.findall(r"\[job (\d) rank \d\].* of 4 on (node\d): sum (\d+)", output))
    assert sums == [(job, host, total) for job, total in (("0", "10"), ("1", "100")) for host in TWO_HOSTS], output


def assert_single_run(output, size):
    lines = re.findall(rf"rank (\d) of {size} on (node\d): sum {size * (size + 1) // 2}", output)
    assert sorted(rank for rank, _ in lines) == list(map(str, range(size))), output
    assert {host for _, host in lines} == {"node1", "node2"}


@pytest.fixture
def examples(app):
    (app.folder / "examples").symlink_to(ROOT / "examples")
    return app.folder / "examples/clusters"


def test_open_mpi_on_one_host(app, cluster):
    output = app.spawn([*cluster.open_mpi("-n", "4"), *sweep(app, forms_group=False)]).wait().output
    assert_swept(app, ["node1"] * 4)
    assert output.count("Detected 4 tasks of Open MPI") == 1


def whole_script(app):
    app.write(ALL_REDUCE + NOTE_PLACE, top=TOP, guard="dist.init_process_group('gloo')", torch=True)
    return app.run_command("", "+x=1,10", "+hydra.job.env_set.X=x${x}")


def test_hydra_ddp_run_under_open_mpi(app, cluster):
    app.spawn([*cluster.open_mpi("-H", "node1,node2"), *whole_script(app)]).wait()
    assert_swept(app, ["node1", "node2"])


def test_open_mpi_with_ranks_dealt_out_in_turn(app, cluster):
    app.spawn(
        [*cluster.open_mpi("-n", "3", "-H", "node1:2,node2:2", "--map-by", "node"), *sweep(app, forms_group=False)]
    ).wait()
    assert_swept(app, TWO_HOSTS[:3])
    assert not list((app.folder / "home/.cache/hydra-ddp-launcher").iterdir())


def test_open_mpi_with_an_address_needs_no_shared_home(app, cluster):
    mpirun = cluster.open_mpi("-H", "node1,node2", "env", "DDP_LAUNCHER_KEY=a key", f"HOME={app.script}/no home")
    app.spawn([*mpirun, *sweep(app, forms_group=False, master_addr="node1", nproc_per_node=2)]).wait()
    assert_swept(app, TWO_HOSTS)


def test_the_mpirun_recipe(app, cluster, examples):
    env = {"OMPI_MCA_plm_rsh_agent": str(cluster.scripts / "hosts.sh")}
    assert_example_ran(app.spawn([*cluster.on("node1"), examples / "mpirun.sh", "node1", "node2"], env).wait().output)


@pytest.mark.parametrize("hosts, expected", [("node1", ["node1"] * 4), ("node1:2,node2:2", TWO_HOSTS)])
def test_mpich(app, cluster, hosts, expected):
    app.spawn([*cluster.mpich("-hosts", hosts, "-n", "4"), *sweep(app, forms_group=expected == TWO_HOSTS)]).wait()
    assert_swept(app, expected)


def test_srun_with_one_task_for_each_node(app, slurm):
    app.spawn([*slurm, "srun", "-N2", "--mpi=pmi2", *sweep(app, nproc_per_node=2)]).wait()
    assert_swept(app, TWO_HOSTS)


def test_hydra_ddp_run_under_srun(app, slurm):
    app.spawn([*slurm, "srun", "-N2", *whole_script(app)]).wait()
    assert_swept(app, ["node1", "node2"])


def submit(app, slurm, *options, script=None):
    if script:
        options = [*options, app.file("job.sh", f"#!/bin/bash\n{script}\n")]
    return app.spawn([*slurm, "sbatch", "--parsable", "-o", "job.out", *options]).wait().output.strip()


def run_batch(app, slurm, *options, script=None):
    """`sbatch --wait` would look only every half minute."""
    job = submit(app, slurm, *options, script=script)

    def final_state():
        time.sleep(0.3)
        return re.search(
            "JobState=(COMPLETED|FAILED)", app.spawn([*slurm, "scontrol", "show", "job", job]).wait().output
        )

    assert wait_until(final_state)[1] == "COMPLETED", (app.folder / "job.out").read_text()


def test_the_slurm_recipe(app, slurm, examples):
    run_batch(app, slurm, examples / "slurm.sh")
    assert_example_ran((app.folder / "job.out").read_text())


def shell(command):
    return shlex.join(map(str, command))


@pytest.mark.parametrize("mpirun", ["mpirun.openmpi", "mpirun.mpich"])
def test_mpirun_inside_slurm(app, slurm, mpirun):
    run_batch(app, slurm, "-N2", "--ntasks-per-node=2", script=shell([mpirun, *sweep(app, forms_group=False)]))
    assert_swept(app, TWO_HOSTS)


def test_a_batch_script_is_one_launcher(app, slurm):
    script = shell(sweep(app, forms_group=False, nproc_per_node=2))
    run_batch(app, slurm, "-N2", "--ntasks-per-node=2", script=script)
    assert_swept(app, ["node1"] * 2)


def test_a_shell_from_srun_is_one_launcher_and_may_start_a_step(app, slurm):
    command = shell(app.write("note()").command())
    # Like an interactive shell, it ends at once on the tasks that have no terminal.
    script = f"[ -t 0 ] || exit 0; {command} && srun --overlap -N2 -n2 {command}"
    app.spawn([*slurm, "script", "-qec", shell(["srun", "-N2", "--pty", "sh", "-c", script]), "/dev/null"]).wait()
    assert app.facts("rank") == [0, 0, 1]
    app.forget_notes()
    app.spawn([*slurm, "script", "-qec", f"srun -N2 --pty {command}", "/dev/null"]).wait()
    assert app.facts("rank") == [0, 1]


def test_two_sweeps_in_one_allocation_do_not_meet(app, slurm):
    app.write("touch(f'{cfg.x}{RANK}'); wait_for('a0', 'a1', 'b0', 'b1'); note(x=cfg.x)")
    steps = [
        ["srun", "-N2", "-n2", "--overlap", *app.command(f"+x={x}")[:4], f"+x={x}", f"hydra.sweep.dir={x}"]
        for x in "ab"
    ]
    run_batch(app, slurm, "-N2", "-n4", script=f"{shell(steps[0])} &\n{shell(steps[1])}\nwait")
    assert sorted((note["x"], note["rank"]) for note in app.notes()) == [("a", 0), ("a", 1), ("b", 0), ("b", 1)]


STUBBORN = """
    import subprocess
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.run(["sh", "-c", "sleep 300 &"], start_new_session=True)
    note(); wait_for("never")
"""


def test_scancel_leaves_nothing(app, slurm):
    script = shell(["srun", *app.write(STUBBORN).command()])
    job = submit(app, slurm, "-N2", "--ntasks-per-node=2", script=script)
    app.wait_for_notes(4)
    app.spawn([*slurm, "scancel", job]).wait()
    app.assert_nothing_left()


def test_the_sge_recipe(app, sge, examples):
    app.spawn([*sge, "qsub", "-sync", "y", "-o", "job.out", examples / "sge.sh"]).wait()
    assert_example_ran((app.folder / "job.out").read_text())


@pytest.mark.parametrize("mpirun", [["mpirun.openmpi", "-x", "TEST_MARK"], ["mpirun.mpich"]], ids=lambda v: v[0])
def test_qdel_leaves_nothing(app, sge, mpirun):
    app.file("job.sh", "#!/bin/bash\n" + shell([*mpirun, *app.write(STUBBORN).command(grace_s=1)]))
    qsub = ["qsub", "-terse", "-V", "-cwd", "-j", "y", "-o", "job.out", "-pe", "mpi", "4", "job.sh"]
    job = app.spawn([*sge, *qsub]).wait().output.strip()
    app.wait_for_notes(4)
    app.spawn([*sge, "qdel", job]).wait()
    wait_until(lambda: not app.processes(), "all processes to end")


def torchrun(node, *options):
    return [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}", *options]


def test_an_outer_torchrun(app, cluster):
    options = ["--master-addr=node1", "--nproc-per-node=2"]
    command = sweep(app)[1:]
    for run in [app.spawn([*cluster.on(f"node{n + 1}"), *torchrun(n, *options), *command]) for n in (0, 1)]:
        run.wait()
    assert_swept(app, TWO_HOSTS)


@pytest.mark.parametrize("backend", ["static", "c10d", "etcd", "etcd-v2"])
def test_pet_variables_alone(app, cluster, etcd, backend):
    env = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "2", "PET_STANDALONE": "", "WORLD_SIZE": "2", "RANK": "1"}
    if backend == "static":
        env.update(PET_MASTER_ADDR="node1", PET_MASTER_PORT="23456")
    else:
        # One id for all runs: a finished sweep leaves nothing in the way of the next.
        endpoint = "node2" if backend == "c10d" else "node1:2379"
        env.update(PET_RDZV_BACKEND=backend, PET_RDZV_ENDPOINT=endpoint, PET_RDZV_ID="sweep")
    command = sweep(app, forms_group=backend in ("static", "etcd"))
    for run in [app.spawn([*cluster.on(f"node{n + 1}"), *command], env | {"PET_NODE_RANK": str(n)}) for n in (1, 0)]:
        run.wait()
    assert_swept(app, TWO_HOSTS, in_order=backend == "static")


def test_optuna_runs_once_and_small_jobs_run_side_by_side(app, cluster):
    app.write(
        """
        import socket
        note(x=cfg.x, host=socket.gethostname(), devices=os.environ["CUDA_VISIBLE_DEVICES"])
        touch(str(JOB)); wait_for(str(JOB ^ 1))
        return cfg.x
        """,
        config="x: 0",
    )
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=4", "x=interval(0,1)", *settings(nodes_per_job=1)]
    mpirun = cluster.mpich("-hosts", "node1:2,node2:2", "-n", "4")
    output = app.spawn([*mpirun, *app.command(*search)], {"CUDA_VISIBLE_DEVICES": "4,5"}).wait().output
    assert output.count("Best value") == 1
    assert (len(app.notes()), len(set(app.facts("x")))) == (8, 4)
    assert app.facts("host") == TWO_HOSTS * 2
    assert set(app.facts("devices")) == {"4,5"}


def test_init_under_open_mpi(app, cluster):
    assert_single_run(app.spawn([*cluster.open_mpi("-H", "node1:2,node2:2"), *SINGLE_RUN]).wait().output, 4)


def test_init_under_mpich(app, cluster):
    assert_single_run(app.spawn([*cluster.mpich("-hosts", "node1,node2", "-n", "3"), *SINGLE_RUN]).wait().output, 3)


def test_init_under_srun(app, slurm):
    assert_single_run(app.spawn([*slurm, "srun", "-N2", "-n4", *SINGLE_RUN]).wait().output, 4)


def test_init_under_torchrun(app, cluster):
    runs = [
        app.spawn([*cluster.on(f"node{n + 1}"), *torchrun(n, "--master-addr=node1"), SINGLE_RUN[1]]) for n in (0, 1)
    ]
    assert_single_run("".join(run.wait().output for run in runs), 2)
