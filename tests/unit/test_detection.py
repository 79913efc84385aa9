"""From variables and settings to a plan. The last tests start tasks, with an engine's variables set by hand."""

import pytest

from ddp_launcher.backends.peers.banner import describe_cluster
from ddp_launcher.backends.peers.engines import detect_task, first_host
from ddp_launcher.backends.peers.members import form_nodes
from ddp_launcher.backends.peers.plan import make_plan
from ddp_launcher.errors import LauncherError
from ddp_launcher.protocol.peers import Member
from ddp_launcher.settings.schema import JobSettings, SweepSettings, cluster_sources, read_settings, unsupported


def variables(text):
    return dict(word.split("=", 1) for word in text.split())


ALLOCATION = variables("SLURM_JOB_ID=3 SLURM_NTASKS=4 SLURM_JOB_NODELIST=node[1-2]")
BATCH = ALLOCATION | variables("SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0")
STEP = ALLOCATION | variables(
    "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=5 SLURM_PROCID=4 SLURM_LOCALID=0 SLURM_NODEID=2 "
    "SLURM_STEP_NODELIST=node[4-6] SLURM_STEP_TASKS_PER_NODE=2(x2),1"
)
OPEN_MPI = variables(
    "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2 "
    "PMIX_NAMESPACE=17"
)
MPICH = variables("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2 PMI_FD=6")
TORCHRUN = variables(
    "TORCHELASTIC_RUN_ID=none RANK=2 WORLD_SIZE=4 LOCAL_RANK=0 LOCAL_WORLD_SIZE=2 GROUP_RANK=1 MASTER_ADDR=head "
    "MASTER_PORT=29500 TORCHELASTIC_USE_AGENT_STORE=True"
)
FLUX = variables("FLUX_JOB_ID=f2a FLUX_JOB_SIZE=4 FLUX_JOB_NNODES=2 FLUX_TASK_RANK=3 FLUX_TASK_LOCAL_ID=1")
PMI = variables("PMI_RANK=3 PMI_SIZE=4")
PALS = variables("PALS_RANKID=3 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2 PALS_APID=9c1")
SGE = variables("SGE_ROOT=/sge JOB_ID=1 NSLOTS=4 NHOSTS=2 SGE_TASK_ID=undefined")


def plan(environ, **explicit):
    return make_plan(read_settings(SweepSettings, explicit, environ), environ)


@pytest.mark.parametrize(
    "environ, expected",
    [
        (STEP, ("srun", 4, 5, 0, 1)),
        (STEP | variables("PMI_RANK=4 PMI_SIZE=5 PMI_FD=9"), ("srun", 4, 5, 0, 1)),
        (OPEN_MPI, ("Open MPI", 3, 4, 1, 2)),
        (STEP | OPEN_MPI, ("Open MPI", 3, 4, 1, 2)),
        (STEP | MPICH, ("MPICH", 3, 4, 1, 2)),
        (SGE | MPICH, ("MPICH", 3, 4, 1, 2)),
        (STEP | TORCHRUN, ("torchrun", 2, 4, 0, 2)),
        (FLUX, ("Flux", 3, 4, 1, None)),
        (STEP | FLUX | PALS | PMI, ("Flux", 3, 4, 1, None)),
        (FLUX | OPEN_MPI, ("Open MPI", 3, 4, 1, 2)),
        (BATCH | PALS | PMI, ("Cray PALS", 3, 4, 1, 2)),
        (STEP | PALS | PMI, ("srun", 4, 5, 0, 1)),
        (PMI, ("PMI", 3, 4, None, None)),
    ],
)
def test_the_innermost_engine_gives_the_rank(environ, expected):
    task = detect_task(environ)
    assert (task.engine, task.rank, task.size, task.local_rank, task.local_size) == expected


@pytest.mark.parametrize(
    "environ",
    [
        {},
        ALLOCATION,
        BATCH,
        SGE,
        STEP | {"SLURM_STEP_ID": "4294967290"},
        variables("RANK=1 WORLD_SIZE=2"),
        TORCHRUN | {"DDP_JOB_NUM": "0"},
        STEP | {"PET_STANDALONE": "1"},
    ],
)
def test_these_are_one_launcher(environ):
    assert plan(environ).most == 1


def test_an_interactive_shell_is_one_launcher_and_its_steps_are_not():
    environ = STEP | PMI | {"SLURM_PTY_PORT": "1234"}
    assert detect_task(environ, from_shell=True) is None
    assert detect_task(environ, from_shell=False).size == 5


def test_standalone_was_meant_for_an_outer_torchrun():
    assert plan(TORCHRUN | {"PET_STANDALONE": "1"}).most == 4
    assert plan(TORCHRUN, standalone=True).most == 1


@pytest.mark.parametrize("devices", ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"])
@pytest.mark.parametrize(
    "text",
    [
        "SLURM_GPUS_PER_TASK=1",
        "SLURM_GPUS_PER_TASK=a100:1",
        "SLURM_TRES_PER_TASK=gres/gpu:1",
        "SLURM_TRES_PER_TASK=cpu=4,gres/gpu:a100=1,gres/gpumem=8",
        "SLURM_TRES_BIND=gres/nic:per_task:2+gres/gpu:verbose,per_task:1",
        "SLURM_TRES_BIND=gres/gpu:single:1",
        "SLURM_GPU_BIND=map_gpu:0,1",
    ],
)
def test_a_task_that_sees_only_its_own_gpu_is_a_node_by_itself(text, devices):
    environ = STEP | variables(text)
    assert detect_task(environ | {devices: "0"}).node == "4"
    assert detect_task(environ | {devices: "0,1"}).node is None
    assert detect_task(environ).node is None


@pytest.mark.parametrize("cards, count", [("aa", 1), ("ab", 2)])
def test_tasks_that_mean_different_cards_by_one_name_are_nodes_by_themselves(cards, count):
    members = [Member("h", rank, "h", "", ["0"], [rank], 1, cards={"0": card}) for rank, card in enumerate(cards)]
    assert len(form_nodes(members)) == count


@pytest.mark.parametrize(
    "environ, words",
    [
        (PALS, "PALS_RANKID=3 .* hydra.launcher.nnodes, node_rank and master_addr.* export PMI_SIZE"),
        (PALS | {"PALS_RANKID": "0"}, "PALS_LOCAL_SIZE=2 shows that this process is one of several"),
        (variables("PMIX_RANK=1"), "PMIX_RANK=1"),
        (variables("MV2_COMM_WORLD_SIZE=2"), "MV2_COMM_WORLD_SIZE=2"),
        (PMI, "task 3 of 4 .* hydra.launcher.master_addr"),
    ],
)
def test_one_of_several_that_cannot_join_them_is_refused(environ, words):
    with pytest.raises(LauncherError, match=words):
        plan(environ)
    assert plan(environ, standalone=True).most == 1
    assert plan(environ, nnodes=4, node_rank=3, master_addr="head").rank == 3


@pytest.mark.parametrize(
    "text, warned",
    [
        ("WORLD_SIZE=2 RANK=1", True),
        ("PMIX_RANK=0", True),
        ("AWS_BATCH_JOB_NUM_NODES=2", True),
        ("WORLD_SIZE=1 RANK=0", False),
        ("WORLD_SIZE=2 PET_NNODES=1", False),
        ("PMIX_RANK=0 SLURM_STEP_ID=4294967290", False),
        ("PMI_RANK=0 PMI_SIZE=1", False),
    ],
)
def test_one_that_may_have_peers_is_warned(caplog, text, warned):
    assert plan(variables(text)).most == 1
    assert ("hydra.launcher.standalone=true" in caplog.text) == warned


def test_under_an_engine_a_busy_master_port_has_stand_ins():
    ports = plan(STEP, master_port=23456).ports
    assert ports == (23456, *plan(STEP).ports)


def test_a_broken_engine_variable_is_named():
    with pytest.raises(LauncherError, match="OMPI_COMM_WORLD_SIZE='many'"):
        detect_task(OPEN_MPI | {"OMPI_COMM_WORLD_SIZE": "many"})


@pytest.mark.parametrize(
    "hostlist, host", [("a", "a"), ("a,b", "a"), ("gpu[007-009,012],x", "gpu007"), ("r[1,3]n[05-06]", "r1n05")]
)
def test_first_host(hostlist, host):
    assert first_host(hostlist) == host


@pytest.mark.parametrize(
    "environ, explicit, place",
    [
        (STEP, {}, ("static", "node4")),
        (STEP, {"master_addr": "fast0"}, ("static", "fast0")),
        (STEP, {"rdzv_backend": "c10d", "rdzv_endpoint": "head:1234"}, ("c10d", "head")),
        (OPEN_MPI, {}, ("file", None)),
        (OPEN_MPI | {"PET_MASTER_ADDR": "head"}, {}, ("static", "head")),
        (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, {}, ("static", "127.0.0.1")),
        (MPICH, {}, ("pmi", None)),
        (FLUX | {"PMI_FD": "9"}, {}, ("pmi", None)),
        (FLUX | {"PMI_FD": "9"}, {"master_addr": "head"}, ("static", "head")),
        (FLUX, {}, ("file", None)),
        (PMI | variables("PALS_RANKID=3 PALS_LOCAL_RANKID=1 PBS_NODEFILE=/aux/7"), {}, ("file", None)),
        (PMI | {"PMI_FD": "9"}, {}, ("pmi", None)),
        (TORCHRUN | variables("PET_RDZV_BACKEND=etcd PET_RDZV_ENDPOINT=other"), {}, ("engine", "head")),
        (variables("PET_NNODES=2 PET_RDZV_BACKEND=etcd-v2 PET_RDZV_ENDPOINT=[::1]:2379"), {}, ("etcd", "::1")),
    ],
)
def test_where_launchers_meet(environ, explicit, place):
    made = plan(environ, **explicit)
    assert (made.rendezvous, made.host) == place


@pytest.mark.parametrize("change", [{"SLURM_STEP_ID": "1"}, {"SLURM_JOB_ID": "4"}, {"SLURM_RESTART_COUNT": "1"}])
def test_other_steps_and_requeued_jobs_meet_apart(change):
    assert plan(STEP | change).run_id != plan(STEP).run_id


def test_an_explicit_value_wins_even_if_it_is_the_default():
    environ = variables("PET_NNODES=2 PET_NPROC_PER_NODE=8 PET_MAX_RESTARTS=3 PET_STANDALONE=0 WORLD_SIZE=9")
    assert (plan(environ).most, plan(environ, nnodes=3).most, plan(environ, nnodes=1).most) == (2, 3, 1)
    assert read_settings(JobSettings, {}, environ) == JobSettings(nproc_per_node=8, max_restarts=3)
    assert read_settings(JobSettings, {"nproc_per_node": 1, "max_restarts": 0}, environ) == JobSettings(1)


def test_every_pet_variable_is_read():
    environ = variables(
        "PET_NNODES=1:4 PET_NODE_RANK=1 PET_MASTER_ADDR=a PET_MASTER_PORT=23456 PET_LOCAL_ADDR=b PET_RDZV_ID=7 "
        "PET_RDZV_BACKEND=c10d PET_RDZV_ENDPOINT=c:5 PET_RDZV_CONF=join_timeout=9,is_host=0 PET_STANDALONE=TRUE"
    )
    assert read_settings(SweepSettings, {}, environ) == SweepSettings(
        nnodes=(1, 4), node_rank=1, master_addr="a", master_port=23456, local_addr="b", rdzv_id="7", standalone=True,
        rdzv_backend="c10d", rdzv_endpoint=("c", 5), rdzv_conf={"join_timeout": 9, "is_host": False},
    )  # fmt: skip
    assert unsupported(SweepSettings(), environ | {"PET_LOG_DIR": "x", "PET_TEE": ""}) == ["PET_LOG_DIR"]


@pytest.mark.parametrize("text, on", [("1", 1), ("true", 1), ("True", 1), ("0", 0), ("FALSE", 0), ("", 0)])
def test_pet_standalone(text, on):
    assert plan({"PET_STANDALONE": text, "PET_NNODES": "2"}).most == (1 if on else 2)


@pytest.mark.parametrize(
    "text, words",
    [
        ("PET_STANDALONE=yes", "PET_STANDALONE=yes is not valid"),
        ("PET_NNODES=two", "PET_NNODES=two is not valid"),
        ("PET_NNODES=2 PET_NODE_RANK=2", "node_rank=2 does not fit nnodes=2"),
        ("PET_NNODES=2 PET_RDZV_BACKEND=c10d", "PET_RDZV_ENDPOINT"),
    ],
)
def test_bad_pet_values(text, words):
    with pytest.raises(LauncherError, match=words):
        plan(variables(text))


def test_tasks_on_one_host_make_one_node_even_if_their_ranks_alternate():
    members = [Member(f"h{r % 2}", r, f"h{r % 2}", "", [f"gpu{r}"], [r], 1) for r in (0, 3, 2, 1)]
    nodes = form_nodes(members)
    assert [(index, n.info.name, n.info.tasks, n.info.cores, n.info.devices) for index, n in nodes.items()] == [
        (0, "h0", 2, 2, ("gpu0", "gpu2")),
        (3, "h1", 2, 2, ("gpu1", "gpu3")),
    ]


def test_the_banner_says_where_values_came_from():
    environ, explicit = STEP | {"PET_MAX_RESTARTS": "2"}, {"rdzv_conf": "key=/secret"}
    nodes = [orders.info for orders in form_nodes([Member("node4", 0, "node4", "", [], [], 1)]).values()]
    banner = describe_cluster(plan(environ), nodes, cluster_sources(explicit, environ), environ)
    assert "5 tasks of srun in Slurm job 3" in banner
    assert "max_restarts: 2 (from PET_MAX_RESTARTS)" in banner
    assert "nproc_per_node: 1 (from srun)" in banner
    assert "secret" not in banner
    assert describe_cluster(plan({}), nodes, {}, {}) is None
