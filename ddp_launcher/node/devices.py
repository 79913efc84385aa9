"""Finding this machine's GPUs without initialising CUDA."""

import contextlib
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ddp_launcher.errors import LauncherError
from ddp_launcher.settings.variables import DEVICE_LISTS, device_names

log = logging.getLogger(__name__)

_KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


def choose_pool(chosen: tuple[str, ...] | None, environ: Mapping[str, str]) -> tuple[str, ...]:
    if chosen is None:
        return find_devices(environ)
    variable = next((name for name in DEVICE_LISTS if name in environ), None)
    if variable and (visible := device_names(environ[variable])) and not set(chosen) <= set(visible):
        log.warning(
            f"hydra.launcher.devices=[{','.join(chosen)}] reaches outside {variable}={environ[variable]}. "
            "Its entries replace that list, and do not count within it."
        )
    return chosen


def find_devices(environ: Mapping[str, str]) -> tuple[str, ...]:
    for variable in DEVICE_LISTS:
        if variable in environ:
            return device_names(environ[variable])
    if "ROCR_VISIBLE_DEVICES" in environ:
        # It stays in force for the ranks, and a lease counts within it.
        return _numbered(len(device_names(environ["ROCR_VISIBLE_DEVICES"])))
    return _nvidia_devices() or _numbered(_count_amd_devices())


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _nvidia_devices() -> tuple[str, ...]:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return ()
    try:
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return tuple(name for i, handle in enumerate(handles) for name in list(_mig(pynvml, handle)) or [str(i)])
    except pynvml.NVMLError as error:
        raise LauncherError(f"NVML cannot list the GPUs: {error}. Name them in hydra.launcher.devices.") from None
    finally:
        pynvml.nvmlShutdown()


def _mig(pynvml: Any, handle: object) -> Iterator[str]:
    """A GPU in MIG mode can be used only through its instances."""
    with contextlib.suppress(pynvml.NVMLError):
        if pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with contextlib.suppress(pynvml.NVMLError):  # an empty place
                    yield pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index))


def _count_amd_devices() -> int:
    count = 0
    for properties in _KFD_NODES.glob("*/properties"):
        with contextlib.suppress(OSError):  # a GPU outside our cgroup
            count += bool(re.search(r"^simd_count [1-9]", properties.read_text(), re.MULTILINE))
    return count
