"""Leases, with a stand-in for the driver, or with device names that no driver confirms."""

import itertools
import os

import pytest

from harness import most_at_once
from nvml import add_cards

NOTE_DEVICES = "note(devices=os.environ.get('CUDA_VISIBLE_DEVICES'))"


def test_jobs_of_mixed_sizes_share_no_device(app):
    app.write(
        "note(begin=os.environ['CUDA_VISIBLE_DEVICES'].split(',')); time.sleep(0.1); note(end=True)", config="gpus: 1"
    )
    app.run("+x=1,2", "gpus=1,2,4", nproc_per_node="${gpus}", env={"CUDA_VISIBLE_DEVICES": "2, 5,7,GPU-a"})
    begins, ends = ([note for note in app.notes(key) if note["rank"] == 0] for key in ("begin", "end"))
    assert [len(note["begin"]) for note in begins] == [1, 2, 4] * 2
    assert set(begins[2]["begin"]) == {"2", "5", "7", "GPU-a"}
    for a, b in itertools.combinations(range(6), 2):
        overlap = begins[a]["time"] < ends[b]["time"] and begins[b]["time"] < ends[a]["time"]
        assert not (overlap and set(begins[a]["begin"]) & set(begins[b]["begin"]))


def test_auto_runs_what_the_devices_hold_and_reuses_a_freed_one_at_once(app):
    app.write(f"{NOTE_DEVICES}; touch(str(JOB)); wait_for(*'01234' if JOB != 2 else '0123')")
    app.run("+x=range(5)", devices="[a,b]", jobs_per_device=2)
    *first, last = app.facts("devices")  # the first four lock their devices at once, in any order
    assert sorted(first) == list("aabb") and last == first[2]


def test_a_list_from_env_set_is_reserved(app):
    app.write("note(begin=os.environ['CUDA_VISIBLE_DEVICES']); time.sleep(0.1); note(end=True)")
    app.run("+x=range(3)", "+hydra.job.env_set.CUDA_VISIBLE_DEVICES=1", devices="[0,1]")
    assert (app.facts("begin"), most_at_once(app)) == (["1"] * 3, 1)


def test_a_job_prefers_cards_on_which_no_other_program_computes(app):
    machine = add_cards(app, 4)
    for card in "02":
        (machine / f"{card}/pids/{os.getpid()}").write_text("100")
    app.write(NOTE_DEVICES).run(nproc_per_node=2)
    assert app.facts("devices") == ["1,3"] * 2


def test_no_job_gets_a_card_that_the_driver_lacks(app):
    add_cards(app, 2)
    app.write(NOTE_DEVICES, config="card: 0")
    output = app.run("card=0,2", "+hydra.job.env_set.CUDA_VISIBLE_DEVICES=${card}", code=1)
    assert "env_set.CUDA_VISIBLE_DEVICES=2 names GPUs that" in output
    assert not app.notes()
    app.run(nproc_per_node="gpu", env={"CUDA_VISIBLE_DEVICES": "0,1,2,3"})
    assert app.facts("devices") == ["0,1"] * 2


def test_devices_per_rank(app):
    app.write(NOTE_DEVICES, config="each: 1").run("each=0,2", devices="[0,1,2,3]", devices_per_rank="${each}")
    assert app.facts("devices") == ["", "0,1"]


@pytest.mark.parametrize("value, warned", [("'0,1'", True), ("os.environ['CUDA_VISIBLE_DEVICES']", False)])
def test_a_script_that_leaves_its_lease_is_warned(app, value, warned):
    output = app.write("pass", top=f"os.environ['CUDA_VISIBLE_DEVICES'] = {value}").run(devices="[0,1]")
    assert ("sets CUDA_VISIBLE_DEVICES=0,1, but this job has leased 0" in output) == warned


@pytest.mark.parametrize("by_init", [False, True])
def test_a_rank_selects_the_first_of_its_own_devices(app, by_init):
    app.write(
        "import ddp_launcher; ddp_launcher.init('gloo')",
        top="""
            torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 4
            torch.cuda.set_device = lambda device: note(device=device)
        """,
        torch=True,
    )
    app.run(devices="[a,b,c,d]", nproc_per_node=2, devices_per_rank=2, backend="gloo", init_process_group=not by_init)
    assert app.facts("device") == [0, 2]


@pytest.mark.parametrize("hip, leased", [("2,1", "2"), (None, "0")])
def test_rocm_gets_its_own_variable(app, hip, leased):
    app.write("return [os.environ[f'{name}_VISIBLE_DEVICES'] for name in ('ROCR', 'HIP', 'CUDA')]")
    app.run(env={"ROCR_VISIBLE_DEVICES": "4,5,6", "HIP_VISIBLE_DEVICES": hip, "CUDA_VISIBLE_DEVICES": None})
    assert app.values() == [["4,5,6", leased, leased]]


def test_nccl_on_mig_instances_is_refused_before_any_job_starts(app):
    app.write("note()", top="torch.cuda.nccl.version = lambda: (2, 27, 3)", config="ranks: 1", torch=True)
    options = {"devices": "[MIG-a,MIG-b]", "nproc_per_node": "${ranks}", "init_process_group": True}
    assert app.run("ranks=1,2", code=1, **options).count("cannot join 2 ranks on MIG instances") == 1
    assert not app.notes()
    app.run("ranks=2", backend="gloo", **options)
    assert len(app.notes()) == 2


@pytest.mark.parametrize(
    "nproc, code, words",
    [("xpu", 1, "neither counted nor leased"), ("auto", 1, "cannot count Intel GPUs"), (1, 0, "are not leased")],
)
def test_intel_gpus_are_not_shared_in_silence(app, nproc, code, words):
    app.write("pass", guard="from ddp_launcher.node import cards; cards.has_xpu = lambda: True")
    assert words in app.run(nproc_per_node=nproc, code=code)


@pytest.mark.parametrize(
    "launcher_settings, words",
    [
        ({"nproc_per_node": 3, "devices_per_rank": 2, "devices": "[0,1]"}, "= 6 devices, and this machine has 2 (0,1)"),
        ({"nproc_per_node": "gpu"}, "nproc_per_node=gpu needs at least 1 device(s), and this machine has 0"),
    ],
)
def test_a_job_that_can_never_fit_is_refused(app, launcher_settings, words):
    output = app.write("note()").run(code=1, **launcher_settings)
    assert words in output
    assert "hydra.launcher.devices_per_rank=0" in output
    assert not app.notes()


@pytest.mark.parametrize("limit", ["affinity", "quota"])
def test_auto_respects_the_usable_cores(app, limit):
    app.write(
        "note(begin=os.environ['OMP_NUM_THREADS']); time.sleep(0.1); note(end=True)",
        guard=f"os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])" if limit == "affinity" else QUOTA_OF_ONE,
    )
    app.run("+x=range(3)", nproc_per_node="auto")
    assert (app.facts("begin"), most_at_once(app)) == (["1"] * 3, 1)


# What a container's cgroup shows, without needing the right to make one.
QUOTA_OF_ONE = """
    import builtins, io
    real_open, real_exists, QUOTA = open, os.path.exists, "/sys/fs/cgroup/cpu.max"
    builtins.open = lambda path, *a, **k: io.StringIO("100000 100000") if path == QUOTA else real_open(path, *a, **k)
    os.path.exists = lambda path: path == QUOTA or real_exists(path)
"""


def test_the_users_thread_count_stays(app):
    app.write("return os.environ['OMP_NUM_THREADS']").run(env={"OMP_NUM_THREADS": "5"})
    assert app.values() == ["5"]


def test_starts_are_staggered(app):
    app.write("pass").run("+x=range(3)", n_jobs=3, stagger_s=0.3)
    starts = sorted(record["started_at"] for record in app.records())
    assert all(later - earlier >= 0.3 for earlier, later in itertools.pairwise(starts))
