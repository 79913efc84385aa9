"""Seeing a library do, at its import, what would make all ranks that are forked afterwards alike or unusable."""

import contextlib
import ctypes
import os
import random
import weakref
from collections.abc import Callable
from typing import Any

from ddp_launcher.compat.patching import replaced
from ddp_launcher.compat.torch import preloading

# Functions whose result must differ between ranks, with the words for a library that calls one.
_PER_PROCESS = (
    (os, "getpid", "reads its process id or makes a temporary file at import"),
    (os, "urandom", "draws random bytes at import"),
    (random.SystemRandom, "getrandbits", "draws random numbers at import"),
    (random.SystemRandom, "randbytes", "draws random bytes at import"),
)


class ImportGuards(contextlib.ExitStack):
    """Patches that last until it is closed. Each callback comes before the real function, and may raise."""

    def before_per_process_calls(self, on_call: Callable[[str], None]) -> None:
        for owner, name, words in _PER_PROCESS:
            self._before(owner, name, lambda *_, words=words: on_call(words))

    def before_cuda_by_ctypes(self, on_use: Callable[[], object]) -> None:
        self._before(ctypes.CDLL, "__getitem__", lambda _library, symbol: symbol == "cuInit" and on_use())

    def before_cuda_by_torch(self, on_use: Callable[[], None]) -> None:
        """Call it once torch's native module is loaded."""
        for owner, name in preloading.cuda_entry_points():
            self._before(owner, name, on_use)

    def collect_unseeded(self, unseeded: "weakref.WeakSet[random.Random]") -> None:
        """A library's own unseeded `random.Random` would give every rank the same numbers."""
        seed = random.Random.seed

        def note_and_seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            unseeded.add(generator) if a is None else unseeded.discard(generator)
            seed(generator, a, version)

        self.enter_context(replaced(random.Random, "seed", note_and_seed))

    def _before(self, owner: object, name: str, action: Callable[..., object]) -> None:
        original, actions = getattr(owner, name), [action]

        def guarded(*args: Any, **kwargs: Any) -> Any:
            for each in actions:
                each(*args)
            return original(*args, **kwargs)

        self.enter_context(replaced(owner, name, guarded))
        self.callback(actions.clear)  # after `from os import getpid`, a module keeps `guarded` for ever
