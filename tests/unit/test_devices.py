"""Leases, with device names that no driver confirms."""

from unittest.mock import Mock

import pynvml
import pytest

from ddp_launcher.errors import LauncherError
from ddp_launcher.node import cards, devices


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


@pytest.fixture
def nvml(monkeypatch):
    """The machine's cards, by PCI bus: each a dict of facts, or the error that NVML gives for it."""
    machine = []

    def checked(answer):
        if isinstance(answer, int):
            raise pynvml.NVMLError(answer)
        return answer

    def fact(name):
        return lambda card: checked(card.get(name, pynvml.NVML_ERROR_NOT_SUPPORTED))

    answers = {
        "Init": list,
        "Shutdown": list,
        "DeviceGetCount": machine.__len__,
        "DeviceGetHandleByIndex": lambda index: checked(machine[index]),
        "DeviceGetMigMode": lambda card: [int("mig" in card)] * 2,
        "DeviceGetMaxMigDeviceCount": lambda card: len(card["mig"]),
        "DeviceGetMigDeviceHandleByIndex": lambda card, index: checked(card["mig"][index]),
        "DeviceGetUUID": fact("uuid"),
        "DeviceGetName": fact("model"),
        "DeviceGetCudaComputeCapability": fact("capability"),
        "DeviceGetNumGpuCores": fact("cores"),
        "DeviceGetComputeRunningProcesses": fact("processes"),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    devices._warn_of_guess.cache_clear()
    return machine


@pytest.fixture(autouse=True)
def sysfs(monkeypatch, tmp_path):
    monkeypatch.setattr(cards, "_KFD", tmp_path / "kfd")
    monkeypatch.setattr(cards, "_DRM", tmp_path / "drm")

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    return write


A, B = {"uuid": "GPU-aa11"}, {"uuid": "GPU-bb22"}
SPLIT = {"uuid": "GPU-cc33", "mig": [{"uuid": "MIG-0"}, pynvml.NVML_ERROR_NOT_FOUND, {"uuid": "MIG-2"}]}


@pytest.mark.parametrize(
    "machine, pool, warning",
    [
        ([A, B], ("0", "1"), ""),
        ([SPLIT, A], ("MIG-0", "MIG-2", "GPU-aa11"), ""),
        ([{**SPLIT, "mig": []}, A], ("GPU-aa11",), ""),
        ([A, pynvml.NVML_ERROR_NO_PERMISSION, B], ("GPU-aa11", "GPU-bb22"), ""),
        ([pynvml.NVML_ERROR_GPU_IS_LOST, B], ("GPU-bb22",), "NVML cannot open GPU 0"),
    ],
)
def test_nvml_lists_what_can_be_used(nvml, caplog, machine, pool, warning):
    nvml += machine
    assert devices.find_devices({}) == pool
    assert caplog.text.partition(": ")[0].endswith(warning) and bool(caplog.text) == bool(warning)


def test_mig_mode_without_instances_is_refused(nvml):
    nvml.append({**SPLIT, "mig": []})
    with pytest.raises(LauncherError, match="MIG mode"):
        devices.find_devices({})


@pytest.mark.parametrize("error, warned", [("LIBRARY_NOT_FOUND", False), ("LIB_RM_VERSION_MISMATCH", True)])
def test_a_broken_driver_is_named_and_a_missing_one_is_not(monkeypatch, caplog, error, warned):
    monkeypatch.setattr(pynvml, "nvmlInit", Mock(side_effect=pynvml.NVMLError(getattr(pynvml, f"NVML_ERROR_{error}"))))
    assert devices.find_devices({}) == ()
    assert ("NVML cannot list the GPUs" in caplog.text) == warned


def test_numbers_and_uuids_name_the_same_cards(nvml):
    nvml += [A, B, SPLIT]
    found = devices.identify(["1", "GPU-bb", "GPU-aa11", "MIG-2"], {})
    assert list(found.values()) == ["GPU-bb22", "GPU-bb22", "GPU-aa11", "MIG-2"]


@pytest.mark.parametrize("machine", [[B], [pynvml.NVML_ERROR_NO_PERMISSION, B]])
def test_in_a_cgroup_0_is_the_jobs_first_card(nvml, machine):
    nvml += machine
    assert devices.identify(["0"], {"SLURM_JOB_ID": "7"}) == {"0": "GPU-bb22"}


@pytest.mark.parametrize("environ, first", [({}, "GPU-bb22"), ({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "GPU-aa11")])
def test_cuda_counts_the_fastest_first_unless_told_otherwise(nvml, caplog, environ, first):
    nvml += [{**A, "model": "T4", "capability": (7, 5)}, {**B, "model": "A100", "capability": (8, 0)}]
    assert devices.identify(["0"], environ) == devices.identify(["0"], environ) == {"0": first}
    assert caplog.text.count("Set CUDA_DEVICE_ORDER=PCI_BUS_ID") == (not environ)


def test_nvml_tells_which_cards_are_in_use(nvml):
    nvml += [{**A, "processes": []}, {**B, "processes": ["someone"]}, SPLIT]
    assert devices.used_by_others(["0", "1", "MIG-0", "9"], {}) == {"1"}


def test_amd_gpus_come_from_the_kernels_topology(nvml, sysfs):
    sysfs("kfd/topology/nodes/0/properties", "cpu_cores_count 8\nsimd_count 0")
    for node, bus in [(2, 0xC1), (10, 0x0A)]:
        sysfs(f"kfd/topology/nodes/{node}/properties", f"simd_count 416\nlocation_id {bus << 8}\nunique_id {node}")
        sysfs(f"kfd/topology/nodes/{node}/gpu_id", 500 + node)
    sysfs("kfd/proc/77/vram_502", 0)
    sysfs("kfd/proc/77/vram_510", 4096)
    assert devices.find_devices({}) == ("0", "1")
    assert devices.identify(["0", "1"], {}) == {"0": "AMD-0000-c1-00.0", "1": "AMD-0000-0a-00.0"}
    for second in ("1", "GPU-000000000000000a"):
        assert devices.identify(["0"], {"ROCR_VISIBLE_DEVICES": second}) == {"0": "AMD-0000-0a-00.0"}
    assert devices.used_by_others(["0", "1"], {}) == {"1"}


def test_without_a_driver_0_is_one_card_only_for_those_who_count_alike(nvml):
    job = {"CUDA_VISIBLE_DEVICES": "0", "SLURM_JOB_ID": "1"}
    bound = {**job, "SLURM_TRES_PER_TASK": "gres/gpu=1"}
    apart = [
        {},
        {"ROCR_VISIBLE_DEVICES": "3"},
        job,
        {**job, "SLURM_JOB_ID": "2"},
        {**job, "SLURM_STEP_GPUS": "2"},
        {**bound, "SLURM_PROCID": "0"},
        {**bound, "SLURM_PROCID": "1"},
    ]
    assert len({devices.identify(["0"], environ)["0"] for environ in apart}) == len(apart)
    assert devices.identify(["0"], {"CUDA_VISIBLE_DEVICES": "1,0"}) == devices.identify(["0"], {})
    assert devices.identify(["MIG-GPU-1/2/0"], job) == {"MIG-GPU-1/2/0": "MIG-GPU-1_2_0"}
    assert devices.used_by_others(["0"], {}) == set()


@pytest.mark.parametrize("chosen, warned", [(("0", "1"), True), (("5",), False)])
def test_a_pool_outside_the_inherited_mask_draws_a_warning(caplog, chosen, warned):
    assert devices.choose_pool(chosen, {"CUDA_VISIBLE_DEVICES": "4,5"}) == chosen
    assert ("reaches outside CUDA_VISIBLE_DEVICES=4,5" in caplog.text) == warned


@pytest.fixture
def group(monkeypatch):
    """Two ranks on a node, with a torch that believes in its GPUs."""
    from ddp_launcher.compat.torch import group

    monkeypatch.setattr(group.torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(group.torch.cuda, "set_device", Mock())
    monkeypatch.setattr(group.dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(group.dist, "init_process_group", Mock())
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    return group


@pytest.mark.parametrize("backend", ["nccl", "undefined", "cpu:gloo,cuda:nccl"])
def test_a_rank_refuses_only_what_its_nccl_cannot_do(group, monkeypatch, backend):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a,MIG-b")
    monkeypatch.setattr(group.torch.cuda.nccl, "version", lambda: (2, 31, 2))
    group.refuse_nccl_on_mig(backend, 2)
    monkeypatch.setattr(group.torch.cuda.nccl, "version", lambda: (2, 27, 3))
    group.refuse_nccl_on_mig(backend, 1)
    group.refuse_nccl_on_mig("gloo", 2)
    with pytest.raises(LauncherError, match="Use the gloo backend"):
        group.refuse_nccl_on_mig(backend, 2)


@pytest.mark.parametrize("backend, count, bound", [("auto", 2, "cuda:1"), ("gloo", 2, "None"), ("nccl", 4, "None")])
def test_nccl_is_bound_to_a_ranks_only_device(group, monkeypatch, backend, count, bound):
    monkeypatch.setattr(group.torch.cuda, "device_count", lambda: count)
    group.form_group(backend, 1)
    assert str(group.dist.init_process_group.call_args.kwargs.get("device_id")) == bound


def test_intel_gpus_count_only_with_a_torch_that_can_use_them(monkeypatch, sysfs, tmp_path):
    sysfs("drm/renderD128/device/vendor", "0x8086")
    monkeypatch.setattr(cards.importlib.util, "find_spec", lambda name: Mock(origin=tmp_path / "torch/__init__.py"))
    assert not cards.has_xpu()
    sysfs("torch/lib/libtorch_xpu.so", "")
    assert cards.has_xpu()
