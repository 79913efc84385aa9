"""The seeds and settings that hold for a whole process: how to read each, and how to set it again.

Reading imports nothing, draws no random number and never initialises CUDA. Values are plain data.
"""

import functools
import inspect
import os
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil

from ddp_launcher.system import mersenne


@dataclass(frozen=True)
class Setting:
    module: str
    name: str  # within the module: the function that sets it or, without a `read`, the attribute that holds it
    default: Any  # what `get` returns until somebody sets it
    read: Callable[[Any], Any] | None = None  # takes the module
    write: Callable[[Any, Any], object] | None = None  # needed unless the function takes the value as it is

    @property
    def full_name(self) -> str:
        return f"{self.module}.{self.name}"

    def locate(self) -> tuple[Any, str]:
        *path, last = self.name.split(".")
        return functools.reduce(getattr, path, sys.modules[self.module]), last

    def get(self) -> Any:
        return self.read(sys.modules[self.module]) if self.read else getattr(*self.locate())

    def set(self, value: Any) -> None:
        if self.write:
            self.write(sys.modules[self.module], value)
        elif self.read:
            getattr(*self.locate())(value)
        else:
            setattr(*self.locate(), value)


def _python_generator(random: Any) -> Any:
    """It takes half a second if the generator is unseeded and has been used, as by Lightning's import."""
    state = random.getstate()
    return state if mersenne.was_seeded(state[1], most_draws=300_000) else None


def _numpy_generator(random: Any) -> Any:
    """`seed` drops the generator's SeedSequence. So does `seed(None)`, whose state then shows it."""
    if random.mtrand._rand._bit_generator._seed_seq is not None:
        return None
    kind, words, *rest = random.get_state()
    words = tuple(words.tolist())
    return (kind, words, *rest) if words[0] != 0x80000000 or mersenne.was_seeded(words, 0) else None


def _torch_generator(torch: Any) -> Any:
    """Unseeded, torch draws a seed of 64 bits. A seed of that size is the user's if it was queued for CUDA too."""
    seed = torch.initial_seed()
    return (seed, bytes(torch.get_rng_state().tolist())) if seed < 2**32 or seed == _cuda_seed(torch) else None


def _seed_torch(torch: Any, value: tuple[int, bytes]) -> None:
    torch.manual_seed(value[0])  # for the GPUs too
    torch.set_rng_state(torch.frombuffer(bytearray(value[1]), dtype=torch.uint8))


def _cuda_seed(torch: Any) -> int | None:
    """Until CUDA is initialised, torch queues the calls that seed it, each with its stack."""
    if torch.cuda.is_initialized():
        return int(own) if (own := torch.cuda.initial_seed()) < 2**32 else None
    for call, stack in filter(None, reversed(torch.cuda._lazy_seed_tracker.get_calls())):
        if not any(re.search(r'torch/random.py", line \d+, in seed$', frame, re.MULTILINE) for frame in stack):
            seed = inspect.getclosurevars(call).nonlocals.get("seed")
            return None if seed is None else int(seed) % 2**64
    return None  # no call, or only `torch.seed`, which asks for a random seed


def _default_device(torch: Any) -> str | None:
    """`torch.get_default_device` would initialise CUDA."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return str(context.device) if context else None


def _thread_count(torch: Any) -> int | None:
    """None for the count that torch starts with. Unless it is a usual one, only a new interpreter can tell that."""
    count: int = torch.get_num_threads()
    cores, at_start = psutil.cpu_count(logical=False) or count, environment_at_start()
    for environ in (at_start, os.environ):  # the script may have set a variable above its imports, or below them
        requested = environ.get("MKL_NUM_THREADS") or environ.get("OMP_NUM_THREADS") or str(cores)
        if requested.isdecimal() and count == min(int(requested), cores):
            return None
    command = [sys.executable, "-c", "import torch; print(torch.get_num_threads())"]
    printed = subprocess.run(command, env=at_start, capture_output=True).stdout.split()
    return count if printed and printed[-1] != b"%d" % count else None


def environment_at_start() -> dict[str, str]:
    """The variables as they were before the script's first line, or as they are now if that record is lost."""
    try:
        recorded = psutil.Process().environ()
    except psutil.AccessDenied:  # a process that has changed its user may not read its own record
        recorded = {}
    # The kernel shows the memory that the process started with, and `setproctitle` writes its title over that.
    return recorded if recorded.keys() & os.environ.keys() else dict(os.environ)


def _start_method(multiprocessing: Any) -> str | None:
    method: str | None = multiprocessing.get_start_method(allow_none=True)
    return None if method == multiprocessing.get_all_start_methods()[0] else method  # any use sets the default


def _sdp(kernel: str) -> Setting:
    return Setting(
        "torch",
        f"backends.cuda.enable_{kernel}_sdp",
        True,
        lambda t: getattr(t.backends.cuda, f"{kernel}_sdp_enabled")(),
    )


# In the order in which they are set: some of torch's precision settings change the later ones.
SETTINGS = (
    Setting("random", "seed", None, _python_generator, lambda random, state: random.setstate(state)),
    Setting("numpy.random", "seed", None, _numpy_generator, lambda random, state: random.set_state(state)),
    Setting("torch", "manual_seed", None, _torch_generator, _seed_torch),
    Setting("torch", "cuda.manual_seed_all", None, _cuda_seed),
    Setting(
        "torch",
        "set_default_dtype",
        "float32",
        lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
    ),
    Setting("torch", "set_default_device", None, _default_device),
    Setting("torch", "set_num_threads", None, _thread_count),
    Setting("torch", "set_flush_denormal", False, lambda _: sys.float_info.min / 2 == 0),
    Setting("torch", "set_grad_enabled", True, lambda torch: torch.is_grad_enabled()),
    Setting("torch", "autograd.set_detect_anomaly", False, lambda torch: torch.is_anomaly_enabled()),
    Setting(
        "torch",
        "use_deterministic_algorithms",
        0,
        lambda torch: torch.get_deterministic_debug_mode(),  # it includes `warn_only`
        lambda torch, mode: torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1),
    ),
    Setting("torch", "backends.fp32_precision", "none"),
    Setting("torch", "set_float32_matmul_precision", "highest", lambda torch: torch.get_float32_matmul_precision()),
    Setting("torch", "backends.cuda.matmul.fp32_precision", "none"),
    Setting("torch", "backends.cuda.matmul.allow_fp16_reduced_precision_reduction", True),
    Setting("torch", "backends.cuda.matmul.allow_bf16_reduced_precision_reduction", True),
    Setting("torch", "backends.cudnn.allow_tf32", True),
    Setting("torch", "backends.cudnn.conv.fp32_precision", "tf32"),
    Setting("torch", "backends.cudnn.benchmark", False),
    Setting("torch", "backends.cudnn.deterministic", False),
    Setting("torch", "backends.cudnn.enabled", True),
    Setting("torch", "backends.mkldnn.enabled", True),
    *map(_sdp, ("flash", "mem_efficient", "math")),
    Setting(
        "torch",
        "multiprocessing.set_sharing_strategy",
        "file_descriptor" if sys.platform == "linux" else "file_system",
        lambda torch: torch.multiprocessing.get_sharing_strategy(),
    ),
    Setting(
        "multiprocessing", "set_start_method", None, _start_method, lambda mp, name: mp.set_start_method(name, True)
    ),
    Setting("sys", "setrecursionlimit", 1000, lambda _: sys.getrecursionlimit()),
)
