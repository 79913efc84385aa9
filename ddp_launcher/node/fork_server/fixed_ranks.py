"""Libraries that note their rank at import. They are preloaded all the same, and each rank then sets its own."""

import os
import sys
import traceback

# Each module keeps the value of this variable in `rank_zero_only.rank`, and uses it for nothing else.
_MODULES = {
    "lightning.fabric.utilities.rank_zero": "RANK",
    "lightning_fabric.utilities.rank_zero": "RANK",
    "torchmetrics.utilities.prints": "LOCAL_RANK",
}


def is_one_reading() -> bool:
    """Whether one of them is the innermost module that is being imported."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>")
    return next((frame.f_globals.get("__name__") for frame in frames), None) in _MODULES


def changed_packages() -> list[str]:
    """Those that keep their rank elsewhere by now, so that ranks must import them."""
    loaded = [name for name in _MODULES if name in sys.modules]
    functions = {name: getattr(sys.modules[name], "rank_zero_only", None) for name in loaded}
    return [name.partition(".")[0] for name, function in functions.items() if getattr(function, "rank", None) != 0]


def variables_read() -> set[str]:
    return {variable for name, variable in _MODULES.items() if name in sys.modules}


def set_own() -> None:
    for name, variable in _MODULES.items():
        if name in sys.modules:
            sys.modules[name].rank_zero_only.rank = int(os.environ[variable])
