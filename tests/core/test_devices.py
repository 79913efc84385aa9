"""Leases, with device names that no driver confirms."""

import itertools
import os
import sys
from types import SimpleNamespace

import pytest

from ddp_launcher.node import devices
from harness import most_at_once

NOTE_DEVICES = "note(devices=os.environ.get('CUDA_VISIBLE_DEVICES'))"


@pytest.mark.parametrize(
    "environ, pool",
    [
        ({"CUDA_VISIBLE_DEVICES": "2,5,7"}, ("2", "5", "7")),
        ({"CUDA_VISIBLE_DEVICES": " GPU-8932f9 , MIG-GPU-1/2/0,"}, ("GPU-8932f9", "MIG-GPU-1/2/0")),
        ({"CUDA_VISIBLE_DEVICES": ""}, ()),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, ()),
        ({"CUDA_VISIBLE_DEVICES": "0,2,-1,1"}, ("0", "2")),
        ({"HIP_VISIBLE_DEVICES": "3", "CUDA_VISIBLE_DEVICES": "0,1"}, ("3",)),
        ({"ROCR_VISIBLE_DEVICES": "4,GPU-ab"}, ("0", "1")),
    ],
)
def test_the_inherited_pool(environ, pool):
    assert devices.find_devices(environ) == pool


def test_nvml_lists_gpus_and_mig_instances(monkeypatch):
    import pynvml

    def instance(handle, index):
        if index == 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return index

    stand_in = SimpleNamespace(
        **{name: getattr(pynvml, name) for name in ("NVMLError", "NVML_DEVICE_MIG_ENABLE")},
        nvmlInit=list,
        nvmlShutdown=list,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=int,
        nvmlDeviceGetMigMode=lambda handle: [handle, handle],
        nvmlDeviceGetMaxMigDeviceCount=lambda handle: 3,
        nvmlDeviceGetMigDeviceHandleByIndex=instance,
        nvmlDeviceGetUUID="MIG-{}".format,
    )
    monkeypatch.setitem(sys.modules, "pynvml", stand_in)
    assert devices.find_devices({}) == ("0", "MIG-0", "MIG-2")


def test_amd_gpus_are_counted_from_the_kernels_topology(monkeypatch, tmp_path):
    for name, simd_count in enumerate([0, 416, 416]):
        (tmp_path / str(name)).mkdir()
        (tmp_path / f"{name}/properties").write_text(f"cpu_cores_count 0\nsimd_count {simd_count}\n")
    monkeypatch.setattr(devices, "_KFD_NODES", tmp_path)
    monkeypatch.setattr(devices, "_nvidia_devices", tuple)
    assert devices.find_devices({}) == ("0", "1")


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
    assert app.facts("devices") == list("ababa")


def test_a_list_from_env_set_is_reserved(app):
    app.write("note(begin=os.environ['CUDA_VISIBLE_DEVICES']); time.sleep(0.1); note(end=True)")
    app.run("+x=range(3)", "+hydra.job.env_set.CUDA_VISIBLE_DEVICES=1", devices="[0,1]")
    assert (app.facts("begin"), most_at_once(app)) == (["1"] * 3, 1)


def test_devices_per_rank(app):
    app.write(NOTE_DEVICES, config="each: 1").run("each=0,2", devices="[0,1,2,3]", devices_per_rank="${each}")
    assert app.facts("devices") == ["", "0,1"]


@pytest.mark.parametrize("value, warned", [("'0,1'", True), ("os.environ['CUDA_VISIBLE_DEVICES']", False)])
def test_a_script_that_leaves_its_lease_is_warned(app, value, warned):
    output = app.write("pass", top=f"os.environ['CUDA_VISIBLE_DEVICES'] = {value}").run(devices="[0,1]")
    assert ("sets CUDA_VISIBLE_DEVICES=0,1, but this job has leased 0" in output) == warned


@pytest.mark.parametrize("chosen, warned", [(("0", "1"), True), (("5",), False)])
def test_a_pool_outside_the_inherited_mask_draws_a_warning(caplog, chosen, warned):
    assert devices.choose_pool(chosen, {"CUDA_VISIBLE_DEVICES": "4,5"}) == chosen
    assert ("reaches outside CUDA_VISIBLE_DEVICES=4,5" in caplog.text) == warned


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


def test_rocm_gets_its_own_variable(app):
    app.write("return [os.environ[f'{name}_VISIBLE_DEVICES'] for name in ('ROCR', 'HIP', 'CUDA')]")
    app.run(env={"ROCR_VISIBLE_DEVICES": "4,5,6", "HIP_VISIBLE_DEVICES": "2,1"})
    assert app.values() == [["4,5,6", "2", "2"]]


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
