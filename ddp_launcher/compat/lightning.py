"""Lightning and torchmetrics store their rank at import. They are preloaded anyway, and each rank corrects it."""

import os
import sys

# Each module keeps the value of this variable in `rank_zero_only.rank`, and uses the variable for nothing else.
RANK_READERS = {
    "lightning.fabric.utilities.rank_zero": "RANK",
    "lightning_fabric.utilities.rank_zero": "RANK",
    "torchmetrics.utilities.prints": "LOCAL_RANK",
}


def loaded_readers() -> dict[str, str]:
    return {name: variable for name, variable in RANK_READERS.items() if name in sys.modules}


def unsupported_packages() -> list[str]:
    """The loaded packages whose version stores the rank somewhere else. They cannot be preloaded."""
    functions = {name: getattr(sys.modules[name], "rank_zero_only", None) for name in loaded_readers()}
    return [name.partition(".")[0] for name, function in functions.items() if getattr(function, "rank", None) != 0]


def set_own_rank() -> None:
    for name, variable in loaded_readers().items():
        sys.modules[name].rank_zero_only.rank = int(os.environ[variable])
