"""Learning that a signal has arrived, whichever handler the script or a library has set for it.

`signal.set_wakeup_fd` would do, but asyncio takes it for itself. So each handler is wrapped as it is set, and
unwrapped for whoever asks for it. The patch is on `_signal`, which also serves `from signal import signal`.
"""

import _signal  # type: ignore[import-not-found]
import functools
import signal
from collections.abc import Callable, Collection
from typing import Any

from ddp_launcher.system.private_names import require


class _Wrapper(functools.partial[Any]):
    """Its first argument is the real handler."""


def watch_signals(signums: Collection[int], on_signal: Callable[[int], None]) -> None:
    """Call `on_signal` before each Python handler of these signals, and when `sigwait` takes one of them."""
    require("Python", _signal, "signal", "getsignal")
    set_handler, get_handler = _signal.signal, _signal.getsignal

    def handle(handler: Callable[..., Any], signum: int, frame: object) -> Any:
        on_signal(signum)
        return handler(signum, frame)

    def unwrapped(handler: Any) -> Any:
        return handler.args[0] if isinstance(handler, _Wrapper) else handler

    def set_wrapped(signum: int, handler: Any) -> Any:
        is_watched = signum in signums and callable(handler)
        return unwrapped(set_handler(signum, _Wrapper(handle, handler) if is_watched else handler))

    def wait_and_tell(wait: Callable[..., Any], *args: Any) -> Any:
        taken = wait(*args)
        if (signum := getattr(taken, "si_signo", taken)) in signums:
            on_signal(signum)
        return taken

    _signal.signal = set_wrapped
    _signal.getsignal = lambda signum: unwrapped(get_handler(signum))
    for name in {"sigwait", "sigwaitinfo", "sigtimedwait"} & vars(signal).keys():  # macOS has only the first
        setattr(signal, name, functools.partial(wait_and_tell, getattr(signal, name)))
    for signum in signums:
        if callable(handler := get_handler(signum)):
            set_wrapped(signum, handler)
