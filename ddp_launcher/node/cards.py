"""This machine's physical GPUs, as their drivers describe them. Nothing here initialises CUDA or HIP."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

_KFD = Path("/sys/class/kfd/kfd")
_DRM = Path("/sys/class/drm")

T = TypeVar("T")


@dataclass(frozen=True)
class Card:
    identity: str
    uuid: str  # as a device list would name it
    is_busy: bool
    model: str = ""
    speed: tuple[int, ...] = ()
    instances: "tuple[Card, ...] | None" = None  # in MIG mode, it can be used only through these


@dataclass(frozen=True)
class Survey:
    cards: list[Card] = field(default_factory=list)  # those that this process may use, in the driver's order
    forbidden: int = 0  # other people's, for example outside our cgroup
    faults: list[str] = field(default_factory=list)


def nvidia() -> Survey:
    """NVML counts by PCI bus, and ignores CUDA_VISIBLE_DEVICES. Like CUDA, it cannot open a card outside our cgroup."""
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
        if error.value not in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
            faults.append(f"NVML cannot list the GPUs: {error}")
    return Survey(cards, forbidden, faults)


@contextlib.contextmanager
def _session(nvml: Any) -> Iterator[None]:
    nvml.nvmlInit()
    try:
        yield
    finally:
        with contextlib.suppress(nvml.NVMLError):
            nvml.nvmlShutdown()


def _nvidia_card(nvml: Any, handle: object, is_instance: bool = False) -> Card:
    def ask(question: Callable[..., T], otherwise: T, *arguments: object) -> T:
        """What a card can tell depends on its model, its driver and our rights."""
        try:
            return question(handle, *arguments)
        except nvml.NVMLError:
            return otherwise

    uuid = nvml.nvmlDeviceGetUUID(handle)
    instances = None
    if not is_instance and ask(nvml.nvmlDeviceGetMigMode, [None])[0] == nvml.NVML_DEVICE_MIG_ENABLE:
        places = range(ask(nvml.nvmlDeviceGetMaxMigDeviceCount, 0))
        handles = [ask(nvml.nvmlDeviceGetMigDeviceHandleByIndex, None, place) for place in places]
        instances = tuple(_nvidia_card(nvml, each, is_instance=True) for each in handles if each is not None)
    return Card(
        identity=uuid,
        uuid=uuid,
        is_busy=bool(ask(nvml.nvmlDeviceGetComputeRunningProcesses, None)),
        model=ask(nvml.nvmlDeviceGetName, ""),
        speed=(*ask(nvml.nvmlDeviceGetCudaComputeCapability, (0, 0)), ask(nvml.nvmlDeviceGetNumGpuCores, 0)),
        instances=instances,
    )


def amd() -> list[Card]:
    """In the order of the kernel's topology, by which ROCm counts."""
    cards = []
    for node in sorted(_KFD.glob("topology/nodes/[0-9]*"), key=lambda node: int(node.name)):
        properties = dict(line.partition(" ")[::2] for line in _read(node / "properties").splitlines())
        if int(properties.get("simd_count", 0)) == 0:  # a CPU, or a GPU outside our cgroup
            continue
        memory_in_use = map(_read, _KFD.glob(f"proc/*/vram_{_read(node / 'gpu_id')}"))
        # Not the unique id, which some models lack and the partitions of one card can share.
        domain, location = (int(properties.get(name, 0)) for name in ("domain", "location_id"))
        cards.append(
            Card(
                identity=f"AMD-{domain:04x}-{location >> 8:02x}-{location >> 3 & 31:02x}.{location & 7}",
                uuid=f"GPU-{int(properties.get('unique_id', 0)):016x}",
                is_busy=any(text not in ("", "0") for text in memory_in_use),
            )
        )
    return cards


def has_xpu() -> bool:
    """Whether there is an Intel GPU, and torch was built for it."""
    if not any(_read(vendor) == "0x8086" for vendor in _DRM.glob("renderD*/device/vendor")):
        return False
    torch = importlib.util.find_spec("torch")
    return bool(torch and torch.origin and (Path(torch.origin).parent / "lib/libtorch_xpu.so").exists())


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
