"""This machine's physical GPUs, as their drivers describe them. Nothing here initialises CUDA in this process."""

import contextlib
import functools
import importlib.util
import itertools
import os
import runpy
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddp_launcher.errors import LauncherError
from ddp_launcher.settings.variables import DEVICE_ORDER
from ddp_launcher.system.process import python_command

_KFD = Path("/sys/class/kfd/kfd")
_DRM = Path("/sys/class/drm")
_ASK_CUDA_S = 300


@dataclass(frozen=True)
class Card:
    identity: str
    uuid: str  # as a device list would name it
    memory_by_pid: dict[int, int]  # as in `Load`
    model: str = ""
    instances: "tuple[Card, ...] | None" = None  # its MIG instances; None if MIG is off


@dataclass(frozen=True)
class Survey:
    cards: list[Card]  # those that this process may use, in the driver's order
    forbidden: int = 0  # how many it may not use, for example outside our cgroup
    faults: tuple[str, ...] = ()


@dataclass(frozen=True)
class Load:
    """What a card or a MIG instance does now. Sizes are in bytes."""

    card: str
    memory_by_pid: dict[int, int]  # 0 if the driver does not tell a process's memory
    used_memory: int  # this and `total_memory` are 0 for a card that shares the host's memory, such as a GB10
    total_memory: int
    busy_percent: int | None  # of the last moments, by all its processes. MIG instances do not tell.


def loads() -> list[Load]:
    """Of the cards on which some process computes. NVML stays open, so this process must not fork ranks later."""
    return [*_nvidia_loads(), *_amd_loads()]


def nvidia_driver() -> str:
    """Its version."""
    import pynvml

    with contextlib.suppress(pynvml.NVMLError), _session(pynvml):
        return str(pynvml.nvmlSystemGetDriverVersion())
    return "unknown"


def nvidia() -> Survey | None:
    """None without a driver.

    NVML counts by PCI bus, and ignores CUDA_VISIBLE_DEVICES. Like CUDA, it cannot open a card outside our cgroup.
    """
    import pynvml

    cards, forbidden, faults = [], 0, []
    try:
        with _session(pynvml):
            for index in range(pynvml.nvmlDeviceGetCount()):
                try:
                    cards.append(_nvidia_card(pynvml, pynvml.nvmlDeviceGetHandleByIndex(index)))
                except pynvml.NVMLError as error:
                    if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
                        forbidden += 1
                    else:
                        faults.append(f"NVML cannot open GPU {index}: {error}")
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
            return None
        if error.value != pynvml.NVML_ERROR_NO_PERMISSION:
            faults.append(f"NVML cannot list the GPUs: {error}")
    return Survey(cards, forbidden, tuple(faults))


@functools.cache  # it takes seconds, and each job's lock needs it
def uuids_fastest_first() -> list[str]:
    """CUDA's default order. Only CUDA knows it, so a short-lived process asks. Empty if torch can use no card."""
    environ = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    environ[DEVICE_ORDER] = "FASTEST_FIRST"
    try:
        command = python_command("ddp_launcher.node.cuda_order", sys.path)
        output = subprocess.run(command, env=environ, capture_output=True, text=True, timeout=_ASK_CUDA_S, check=True)
    except subprocess.SubprocessError as error:
        cause = _after_traceback(error.stderr) if isinstance(error, subprocess.CalledProcessError) else "timeout"
        raise LauncherError(
            f"This machine has GPUs of different models, and torch cannot tell how CUDA numbers them ({cause}). That "
            "needs torch 2.5 or later. Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or name UUIDs in hydra.launcher.devices."
        ) from None
    return [line for line in output.stdout.splitlines() if line.startswith("GPU-")]


def _after_traceback(stderr: str) -> str:
    """The exception's whole text. CUDA's errors have several lines, and the last is only advice on debugging."""
    unindented = itertools.takewhile(lambda line: not line.startswith(" "), reversed(stderr.strip().splitlines()))
    return " ".join(reversed(list(unindented)))


@contextlib.contextmanager
def _session(nvml: Any) -> Iterator[None]:
    nvml.nvmlInit()
    try:
        yield
    finally:
        with contextlib.suppress(nvml.NVMLError):
            nvml.nvmlShutdown()


def _nvidia_card(nvml: Any, handle: object, is_instance: bool = False) -> Card:
    uuid, ask = nvml.nvmlDeviceGetUUID(handle), functools.partial(_ask, nvml, handle)
    instances = None
    if not is_instance and (handles := _mig_instances(nvml, handle)) is not None:
        instances = tuple(_nvidia_card(nvml, each, is_instance=True) for each in handles)
    return Card(
        identity=uuid,
        uuid=uuid,
        memory_by_pid=_nvidia_processes(nvml, handle),
        model=ask(nvml.nvmlDeviceGetName, ""),
        instances=instances,
    )


def _mig_instances(nvml: Any, card: object) -> list[object] | None:
    """NVML's handles of a card's instances. None if MIG is off."""
    if _ask(nvml, card, nvml.nvmlDeviceGetMigMode, [None])[0] != nvml.NVML_DEVICE_MIG_ENABLE:
        return None
    places = range(_ask(nvml, card, nvml.nvmlDeviceGetMaxMigDeviceCount, 0))
    handles = [_ask(nvml, card, nvml.nvmlDeviceGetMigDeviceHandleByIndex, None, place) for place in places]
    return [each for each in handles if each is not None]


def _ask(nvml: Any, handle: object, question: Callable[..., Any], otherwise: Any, *arguments: object) -> Any:
    """What a card can tell depends on its model, its driver and our rights."""
    try:
        return question(handle, *arguments)
    except nvml.NVMLError:
        return otherwise


def _nvidia_loads() -> Iterator[Load]:
    import pynvml

    for uuid, handle in _open_nvidia_cards().items():
        if by_pid := _nvidia_processes(pynvml, handle):
            memory = _ask(pynvml, handle, pynvml.nvmlDeviceGetMemoryInfo, None)
            rates = _ask(pynvml, handle, pynvml.nvmlDeviceGetUtilizationRates, None)
            used, total = (memory.used, memory.total) if memory else (0, 0)
            yield Load(uuid, by_pid, used, total, rates.gpu if rates else None)


def _nvidia_processes(nvml: Any, handle: object) -> dict[int, int]:
    processes = _ask(nvml, handle, nvml.nvmlDeviceGetComputeRunningProcesses, [])
    return {each.pid: each.usedGpuMemory or 0 for each in processes}


@functools.cache
def _open_nvidia_cards() -> dict[str, object]:
    """NVML's handles, by UUID. A card in MIG mode gives way to its instances."""
    import pynvml

    handles: dict[str, object] = {}
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):
                card = pynvml.nvmlDeviceGetHandleByIndex(index)
                instances = _mig_instances(pynvml, card)
                handles |= {
                    pynvml.nvmlDeviceGetUUID(each): each for each in ([card] if instances is None else instances)
                }
    return handles


def _amd_loads() -> Iterator[Load]:
    for node, properties in _amd_nodes():
        gpu_id, device = _read(node / "gpu_id"), _DRM / f"renderD{properties.get('drm_render_minor')}" / "device"
        names = "mem_info_vram_used", "mem_info_vram_total", "gpu_busy_percent"
        used, total, busy = (_read(device / name) for name in names)
        if (by_pid := _amd_processes(gpu_id)) and used and total:
            yield Load(gpu_id, by_pid, int(used), int(total), int(busy) if busy else None)


def _amd_processes(gpu_id: str) -> dict[int, int]:
    sizes = {int(path.parent.name): int(_read(path) or 0) for path in _KFD.glob(f"proc/[0-9]*/vram_{gpu_id}")}
    return {pid: size for pid, size in sizes.items() if size}  # a process has this file for every card


def _amd_nodes() -> Iterator[tuple[Path, dict[str, str]]]:
    """Each GPU's folder in the kernel's topology, and its properties."""
    for node in sorted(_KFD.glob("topology/nodes/[0-9]*"), key=lambda node: int(node.name)):
        properties = dict(line.partition(" ")[::2] for line in _read(node / "properties").splitlines())
        if int(properties.get("simd_count", 0)):  # 0 for a CPU, and for a GPU outside our cgroup
            yield node, properties


def amd() -> list[Card]:
    """In the order of the kernel's topology, by which ROCm counts. Empty unless torch was built for ROCm."""
    cards = []
    for node, properties in _amd_nodes():
        # Not the unique id, which some models lack and the partitions of one card can share.
        domain, location = (int(properties.get(name, 0)) for name in ("domain", "location_id"))
        cards.append(
            Card(
                identity=f"AMD-{domain:04x}-{location >> 8:02x}-{location >> 3 & 31:02x}.{location & 7}",
                uuid=f"GPU-{int(properties.get('unique_id', 0)):016x}",
                memory_by_pid=_amd_processes(_read(node / "gpu_id")),
            )
        )
    return cards if cards and torch_build("hip") else []


def has_xpu() -> bool:
    """Whether there is an Intel GPU, and torch was built for it."""
    is_intel = any(_read(vendor) == "0x8086" for vendor in _DRM.glob("renderD*/device/vendor"))
    return is_intel and bool(torch_build("xpu"))


def torch_build(platform: str) -> str | None:
    """The version of "cuda", "hip" or "xpu" that torch was built for, if any. It does not import torch."""
    torch = importlib.util.find_spec("torch")
    file = Path(torch.origin).with_name("version.py") if torch and torch.origin else None
    return runpy.run_path(str(file)).get(platform) if file and file.exists() else None


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
