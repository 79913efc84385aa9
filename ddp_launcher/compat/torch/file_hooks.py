"""`torch.save` and safetensors open files in native code, which raises no audit event."""

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ddp_launcher.compat.import_hook import after_import

# Each function's module, its name, the position of the path among its arguments, and how it opens the file.
NATIVE_OPENERS = (
    ("torch.serialization", "_open_zipfile_writer", 0, os.O_WRONLY | os.O_TRUNC),
    ("safetensors.torch", "serialize_file", 1, os.O_WRONLY | os.O_TRUNC),
    ("safetensors.torch", "safe_open", 0, os.O_RDONLY),
)


def watch_native_io(on_open: Callable[[Any, int], None]) -> None:
    """If a library no longer has one of these functions, we only miss the files that it opens."""

    def patch(name: str, position: int, flags: int, module: ModuleType) -> None:
        if (opener := getattr(module, name, None)) is None:
            return

        @functools.wraps(opener, updated=())
        def watched(*args: Any, **kwargs: Any) -> Any:
            if len(args) > position and isinstance(args[position], str | os.PathLike):
                on_open(args[position], flags)
            return opener(*args, **kwargs)

        setattr(module, name, watched)

    for module_name, name, position, flags in NATIVE_OPENERS:
        after_import(module_name, functools.partial(patch, name, position, flags))
