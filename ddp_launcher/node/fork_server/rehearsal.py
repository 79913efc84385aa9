"""Work that every rank would otherwise repeat."""

import contextlib
import functools
import weakref

from ddp_launcher.errors import LauncherError


@functools.cache
def rehearse() -> None:
    import encodings.idna  # noqa: F401  # for the first connection

    from omegaconf import OmegaConf

    import ddp_launcher.node.fork_server.forked
    import ddp_launcher.settings.configs  # noqa: F401  # a job's config refers to these classes
    from ddp_launcher.compat.hydra import config_copy, entry

    config_copy.is_safe()
    with contextlib.suppress(LauncherError):  # only a whole script needs it, and its launcher has checked
        entry.install()
    # The interpolation parser builds its tables as it goes, and YAML compiles its patterns.
    hydra = {"runtime": {"output_dir": "folder"}, "job": {"name": "train"}}
    log_file = "${hydra.runtime.output_dir}/${hydra.job.name}.log"
    config = OmegaConf.create({"hydra": hydra, "file": log_file, "call": "${oc.select:hydra.job.num,1}", "list": [1.5]})
    OmegaConf.to_yaml(config, resolve=True)


def skip_operator_teardown() -> None:
    """At exit torch unregisters its operators one by one, which takes a third of a short job's time."""
    for finalizer in list(getattr(weakref.finalize, "_registry", ())):  # without it, ranks only exit more slowly
        if (pending := finalizer.peek()) and getattr(pending[1], "__module__", None) == "torch.library":
            finalizer.atexit = False
