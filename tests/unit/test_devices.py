"""Device names and the cards behind them, with stand-ins for NVML, torch and AMD's topology files."""

import contextlib
import threading
import uuid
from unittest.mock import Mock

import pynvml
import pytest

from ddp_launcher.errors import LauncherError
from ddp_launcher.node import cards, devices
from ddp_launcher.node.device_locks import AbstractSockets, DeviceLocks
from ddp_launcher.node.fork_server.pool import Cancelled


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
def test_the_inherited_pool_is_taken_on_trust_without_a_driver(monkeypatch, environ, pool):
    break_nvml(monkeypatch, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    assert devices.find_devices(environ) == pool


def break_nvml(monkeypatch, error):
    monkeypatch.setattr(pynvml, "nvmlInit", Mock(side_effect=pynvml.NVMLError(error)))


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
        "DeviceGetComputeRunningProcesses": fact("processes"),
        "DeviceGetMemoryInfo": fact("memory"),
        "DeviceGetUtilizationRates": fact("rates"),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    yield machine
    cards.uuids_fastest_first.cache_clear()
    cards._open_nvidia_cards.cache_clear()
    devices._check_list.cache_clear()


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


def test_a_broken_driver_stops_the_sweep_unless_the_devices_are_named(monkeypatch):
    break_nvml(monkeypatch, pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    with pytest.raises(LauncherError, match=r"NVML cannot list the GPUs.*hydra.launcher.devices=\[\]"):
        devices.choose_pool(None, {})
    assert [devices.choose_pool(chosen, {}) for chosen in [(), ("0",)]] == [(), ("0",)]
    break_nvml(monkeypatch, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    assert devices.choose_pool(None, {}) == ()


FOUR = [{"uuid": f"GPU-{letter}1"} for letter in "abcd"]


@pytest.mark.parametrize(
    "machine, listed, pool",
    [
        (FOUR, "0,1,2,3,4,5,6,7", "0,1,2,3"),
        (FOUR, "2,7,1", "2"),
        (FOUR, "GPU-b,GPU-e,GPU-a", "GPU-b"),
        (FOUR, "GPU-,0", ""),
        (FOUR, "3,1", "3,1"),
        ([pynvml.NVML_ERROR_NO_PERMISSION, B], "0,1", "0"),
        ([], "0", ""),
        ([SPLIT], "MIG-2,MIG-GPU-cc33/1/0,MIG-1", "MIG-2,MIG-GPU-cc33/1/0"),
    ],
)
def test_an_inherited_list_ends_at_the_first_entry_that_is_no_card(nvml, caplog, machine, listed, pool):
    nvml += machine
    assert ",".join(devices.choose_pool(None, {"CUDA_VISIBLE_DEVICES": listed})) == pool
    assert (f"Jobs run on {pool or 'the CPU'}." in caplog.text) == (pool != listed)


def test_a_setting_that_names_a_missing_card_is_refused(nvml):
    nvml += FOUR
    assert devices.choose_pool(("3", "GPU-a"), {}) == ("3", "GPU-a")
    with pytest.raises(LauncherError, match=r"devices=\[4,5\] names GPUs that .* lacks: 4,5. Choose among 0,1,2,3"):
        devices.choose_pool(("4", "5"), {})
    for fine in ("", "-1", "2,3"):
        devices.check_env_set({"CUDA_VISIBLE_DEVICES": fine}, {})
    with pytest.raises(LauncherError, match=r"env_set.CUDA_VISIBLE_DEVICES=3,4 names GPUs that .* lacks: 4\."):
        devices.check_env_set({"CUDA_VISIBLE_DEVICES": "3,4"}, {})


def test_numbers_and_uuids_name_the_same_cards(nvml):
    nvml += [A, B, SPLIT]
    found = devices.identify(["1", "GPU-bb", "GPU-aa11", "MIG-2"], {})
    assert list(found.values()) == ["GPU-bb22", "GPU-bb22", "GPU-aa11", "MIG-2"]


@pytest.mark.parametrize("machine", [[B], [pynvml.NVML_ERROR_NO_PERMISSION, B]])
def test_in_a_cgroup_0_is_the_jobs_first_card(nvml, machine):
    nvml += machine
    assert devices.identify(["0"], {"SLURM_JOB_ID": "7"}) == {"0": "GPU-bb22"}


@pytest.fixture
def mixed(nvml, sysfs, monkeypatch, tmp_path):
    """Two cards of different models. The torch of a new process puts the second first, and notes each start."""
    first, second = (uuid.uuid4().hex for _ in range(2))
    nvml += [{"uuid": f"GPU-{first}", "model": "T4"}, {"uuid": f"GPU-{second}", "model": "A100"}]
    sysfs(
        "site/torch.py",
        f"""import os, types
assert "CUDA_VISIBLE_DEVICES" not in os.environ
open({str(tmp_path / "starts")!r}, "a").write("x")
class cuda:
    is_available, init, device_count = lambda: True, lambda: None, lambda: 2
    get_device_properties = lambda number: types.SimpleNamespace(uuid={[second, first]}[number])""",
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    return [card["uuid"] for card in nvml]


def locked_cards(locks, candidates, env_set):
    job = Mock(run_id="job", env_set=env_set)
    with locks.holding(["0"], job=job, stopped=threading.Event(), on_wait=print):
        return [card for card in candidates if card in AbstractSockets().names()]


def test_the_locked_card_is_the_one_that_cuda_gives_the_job(mixed, monkeypatch, tmp_path, caplog):
    by_bus = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    assert devices.choose_pool(None, {}) == ("0", "1")
    locks = DeviceLocks(("0", "1"), 1, {})
    assert locked_cards(locks, mixed, {}) == [mixed[1]]
    assert locked_cards(locks, mixed, by_bus) == [mixed[0]]
    assert locked_cards(DeviceLocks(("0",), 1, by_bus), mixed, {}) == [mixed[0]]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # as the script's top level would
    assert locked_cards(DeviceLocks(("0",), 1, {}), mixed, {}) == [mixed[0]]
    assert (tmp_path / "starts").read_text() == "x"
    assert not caplog.text


def test_numbers_are_refused_where_torch_cannot_tell_cudas_order(mixed, sysfs):
    sysfs("site/torch.py", "raise AttributeError('no uuid')")
    assert devices.identify([mixed[0]], {}) == {mixed[0]: mixed[0]}
    with pytest.raises(LauncherError, match=r"no uuid.*Set CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        devices.identify(["0"], {})


@pytest.mark.parametrize("variable", ["SLURM_SHARDS_ON_NODE", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "UNRELATED"])
def test_allocations_with_shares_of_one_card_do_not_wait_for_each_other(nvml, variable):
    nvml.append({"uuid": f"GPU-{uuid.uuid4().hex}"})
    stopped = threading.Event()
    stopped.set()  # so each job tries once
    running = []
    with contextlib.ExitStack() as held:
        for number, allocation in enumerate("788"):
            locks = DeviceLocks(("0",), 1, {"SLURM_JOB_ID": allocation, variable: "2"})
            with contextlib.suppress(Cancelled):
                job = Mock(run_id=str(number), env_set={})
                held.enter_context(locks.holding(["0"], job=job, stopped=stopped, on_wait=print))
                running.append(allocation)
    assert running == (["7"] if variable == "UNRELATED" else ["7", "8"])


def test_nvml_tells_which_cards_are_in_use(nvml):
    nvml += [{**A, "processes": []}, {**B, "processes": [Mock(pid=7, usedGpuMemory=None)]}, SPLIT]
    assert devices.used_by_others(["0", "1", "MIG-0", "9"], {}) == {"1"}


@pytest.fixture
def torch_build(monkeypatch, sysfs, tmp_path):
    monkeypatch.setattr(cards.importlib.util, "find_spec", lambda name: Mock(origin=tmp_path / "torch/__init__.py"))
    return lambda text: sysfs("torch/version.py", text)


def test_amd_gpus_come_from_the_kernels_topology(nvml, sysfs, torch_build):
    sysfs("kfd/topology/nodes/0/properties", "cpu_cores_count 8\nsimd_count 0")
    for node, bus in [(2, 0xC1), (10, 0x0A)]:
        sysfs(f"kfd/topology/nodes/{node}/properties", f"simd_count 416\nlocation_id {bus << 8}\nunique_id {node}")
        sysfs(f"kfd/topology/nodes/{node}/gpu_id", 500 + node)
    sysfs("kfd/proc/77/vram_502", 0)
    sysfs("kfd/proc/77/vram_510", 4096)
    nvml.append(A)
    torch_build("hip = None")
    assert devices.find_devices({}) == ("0",)
    torch_build("hip = '6.4'")
    assert devices.find_devices({}) == ("0", "1") == devices.find_devices({"HIP_VISIBLE_DEVICES": "0,1,2"})
    assert devices.find_devices({"ROCR_VISIBLE_DEVICES": "1,2,0"}) == ("0",)
    assert devices.identify(["0", "1"], {}) == {"0": "AMD-0000-c1-00.0", "1": "AMD-0000-0a-00.0"}
    for second in ("1", "GPU-000000000000000a"):
        assert devices.identify(["0"], {"ROCR_VISIBLE_DEVICES": second}) == {"0": "AMD-0000-0a-00.0"}
    assert devices.used_by_others(["0", "1"], {}) == {"1"}


def test_without_a_driver_0_is_one_card_only_for_processes_with_the_same_numbering(monkeypatch):
    break_nvml(monkeypatch, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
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


def test_devices_replaces_an_inherited_list_unless_it_could_mean_places_within_it(nvml):
    nvml += FOUR
    environ = {"CUDA_VISIBLE_DEVICES": "1,3"}
    for chosen in [("1",), ("0", "2"), ()]:
        assert devices.choose_pool(chosen, environ) == chosen
    with pytest.raises(LauncherError, match=r"write hydra.launcher.devices=\[1,3\].*unset CUDA_VISIBLE_DEVICES"):
        devices.choose_pool(("0", "1"), environ)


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
    with pytest.raises(LauncherError, match=r"nproc_per_node=1, or whole GPUs. With NVIDIA driver R570 or later"):
        group.refuse_nccl_on_mig(backend, 2)


def test_a_rank_whose_driver_shows_one_mig_instance_gets_advice(group, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a,MIG-b")
    monkeypatch.setattr(group.torch.cuda, "device_count", lambda: 1)
    group.form_group("gloo", 0)
    with pytest.raises(LauncherError, match=r"needs cuda:1.*Before driver R570.*nproc_per_node=1"):
        group.form_group("gloo", 1)


@pytest.mark.parametrize("backend, count, bound", [("auto", 2, "cuda:1"), ("gloo", 2, "None"), ("nccl", 4, "None")])
def test_nccl_is_bound_to_a_ranks_only_device(group, monkeypatch, backend, count, bound):
    monkeypatch.setattr(group.torch.cuda, "device_count", lambda: count)
    group.form_group(backend, 1)
    assert str(group.dist.init_process_group.call_args.kwargs.get("device_id")) == bound


def test_intel_gpus_count_only_with_a_torch_that_can_use_them(sysfs, torch_build):
    sysfs("drm/renderD128/device/vendor", "0x8086")
    torch_build("xpu = None")
    assert not cards.has_xpu()
    torch_build("xpu = '20250101'")
    assert cards.has_xpu()


def test_the_drivers_tell_who_uses_which_card(nvml, sysfs):
    used = {
        "processes": [Mock(pid=7, usedGpuMemory=30), Mock(pid=8, usedGpuMemory=None)],
        "memory": Mock(used=40, total=99),
    }
    split = {**SPLIT, **used, "mig": [{"uuid": "MIG-0", **used}]}
    nvml += [{**A, **used, "rates": Mock(gpu=55)}, {**B, "processes": []}, pynvml.NVML_ERROR_NO_PERMISSION, split]
    sysfs("kfd/topology/nodes/1/properties", "simd_count 416\ndrm_render_minor 128")
    sysfs("kfd/topology/nodes/1/gpu_id", 501)
    sysfs("kfd/proc/7/vram_501", 20)
    sysfs("kfd/proc/8/vram_501", 0)
    for name, value in {"mem_info_vram_used": 25, "mem_info_vram_total": 64, "gpu_busy_percent": 12}.items():
        sysfs(f"drm/renderD128/device/{name}", value)
    assert cards.loads() == [
        cards.Load("GPU-aa11", {7: 30, 8: 0}, 40, 99, 55),
        cards.Load("MIG-0", {7: 30, 8: 0}, 40, 99, None),
        cards.Load("501", {7: 20}, 25, 64, 12),
    ]
