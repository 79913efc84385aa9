"""Work that every rank would otherwise repeat."""

import weakref
from typing import Any


def rehearse() -> None:
    import encodings.idna  # noqa: F401  # for the first connection

    from omegaconf import OmegaConf

    import ddp_launcher.template.forked  # noqa: F401

    # The interpolation parser builds its tables as it goes, and YAML compiles its patterns.
    config = OmegaConf.create({"a": {"b": "x"}, "c": "${a.b}/${a.b}.log", "d": "${oc.select:a.b,1}", "e": [1.5]})
    OmegaConf.to_yaml(config, resolve=True)


def skip_operator_teardown() -> None:
    """At exit torch unregisters its operators one by one, which takes a third of a short job's time."""
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        if (pending := finalizer.peek()) and getattr(pending[1], "__module__", None) == "torch.library":
            finalizer.atexit = False
