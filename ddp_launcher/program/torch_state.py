"""Seeds and settings that hold for a whole process, and that a rank lacks if only the launcher made them."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterable
from typing import Any

_WORD = 2**32


def _python_seed() -> int | None:
    """`random` forgets its seed, but until the first draw it can be worked back from the generator's state."""

    def mix(word: int, factor: int) -> int:
        return (word ^ word >> 30) * factor % _WORD

    # The Mersenne Twister's init_by_array, undone for word 5.
    state, constant = random.getstate()[1], 19650218
    for index in range(1, 6):
        constant = (mix(constant, 1812433253) + index) % _WORD
    fourth, fifth = ((state[index] + index) % _WORD ^ mix(state[index - 1], 1566083941) for index in (4, 5))
    seed = (fifth - (constant ^ mix(fourth, 1664525))) % _WORD
    return seed if random.Random(seed).getstate()[1] == state else None


def _numpy_seed(numpy_random: Any) -> int | None:
    """Until the first draw, the state begins with the seed."""
    key = numpy_random.get_state()[1]
    return int(key[0]) if (numpy_random.RandomState(key[0]).get_state()[1] == key).all() else None


# The call that makes it -> its module, how to read it, and the values that it has by itself.
_STATE: dict[str, tuple[str, Callable[[Any], object], tuple[object, ...]]] = {
    "random.seed": ("random", lambda _: _python_seed(), ()),
    "numpy.random.seed": ("numpy.random", _numpy_seed, ()),
    # An unseeded torch draws a far larger one.
    "torch.manual_seed": ("torch", lambda torch: seed if (seed := torch.initial_seed()) < _WORD else None, ()),
    "torch.set_default_dtype": ("torch", lambda torch: str(torch.get_default_dtype()), ("torch.float32",)),
    "torch.set_float32_matmul_precision": ("torch", lambda torch: torch.get_float32_matmul_precision(), ("highest",)),
    "torch.use_deterministic_algorithms": (
        "torch",
        lambda torch: torch.are_deterministic_algorithms_enabled(),
        (False,),
    ),
    "torch.set_grad_enabled": ("torch", lambda torch: torch.is_grad_enabled(), (True,)),
    "torch.autograd.set_detect_anomaly": ("torch", lambda torch: torch.is_anomaly_enabled(), (False,)),
    "torch.backends.fp32_precision": ("torch", lambda torch: torch.backends.fp32_precision, ("none",)),
    "torch.backends.cuda.matmul.fp32_precision": (
        "torch.backends.cuda",
        lambda cuda: cuda.matmul.fp32_precision,
        ("none",),
    ),
    "torch.backends.cudnn.allow_tf32": ("torch.backends.cudnn", lambda cudnn: cudnn.allow_tf32, (True,)),
    "torch.backends.cudnn.benchmark": ("torch.backends.cudnn", lambda cudnn: cudnn.benchmark, (False,)),
    "torch.backends.cudnn.deterministic": ("torch.backends.cudnn", lambda cudnn: cudnn.deterministic, (False,)),
    "torch.backends.cudnn.enabled": ("torch.backends.cudnn", lambda cudnn: cudnn.enabled, (True,)),
    "torch.multiprocessing.set_sharing_strategy": (
        "torch.multiprocessing",
        lambda sharing: sharing.get_sharing_strategy(),
        ("file_descriptor" if sys.platform == "linux" else "file_system",),
    ),
    "multiprocessing.set_start_method": (
        "multiprocessing",
        lambda mp: None if (name := mp.get_start_method(allow_none=True)) == mp.get_all_start_methods()[0] else name,
        (),
    ),
}


def read_state(names: Iterable[str] = _STATE) -> dict[str, str]:
    """Those of them that somebody has set in this process."""
    found = {}
    for name in names:
        module, read, defaults = _STATE[name]
        with contextlib.suppress(
            KeyError, AttributeError, RuntimeError, TypeError
        ):  # not imported, or not in this version
            if (value := read(sys.modules[module])) is not None and value not in defaults:
                found[name] = str(value)
    return found
