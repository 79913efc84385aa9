"""What a fork server knows of torch's internals. This module does not import torch."""

import sys
import weakref
from collections.abc import Iterator

# A rank would import these only when it wraps a model, steps an optimiser or forms a group: 1.3 s in each job.
# The compiler comes first.
LATE_IMPORTS = ("torch._dynamo", "torch.profiler._cupti_monitor", "ddp_launcher.compat.torch.tcp_store")


def cuda_entry_points() -> Iterator[tuple[object, str]]:
    """The functions through which torch.cuda reaches the driver, by owner and name. A CPU build has none."""
    native = sys.modules.get("torch._C")
    return ((native, name) for name in ("_cuda_getDeviceCount", "_cuda_init") if hasattr(native, name))


def skip_operator_teardown() -> None:
    """At exit torch unregisters its operators one by one, which takes a third of a short job's time."""
    for finalizer in list(getattr(weakref.finalize, "_registry", ())):  # without this name, ranks only exit more slowly
        if (pending := finalizer.peek()) and getattr(pending[1], "__module__", None) == "torch.library":
            finalizer.atexit = False
