"""Seeing what a script logs. TensorBoard, W&B and MLflow have no hook for that, so we wrap their public methods."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType, ModuleType
from typing import Any

Logged = Iterable[tuple[Mapping[str, Any], Any]]  # values by name, and their step if the script gave one
Read = Callable[[], Logged]
OnLogged = Callable[[str, Read], None]  # takes the tracker's name. Only `Read` looks at the arguments, and may raise.

# These modules hand a Trainer's values on to its trackers, partly under other names. Our callback has them already.
_HANDING_ON = {
    "lightning.pytorch.trainer.connectors.logger_connector.logger_connector",
    "pytorch_lightning.trainer.connectors.logger_connector.logger_connector",
    "transformers.integrations.integration_utils",
}
_MOST_FRAMES = 6  # from a tracker's method up to such a module, through loggers and decorators

_writers: "weakref.WeakSet[Any]" = weakref.WeakSet()


def flush_writers() -> None:
    for writer in list(_writers):
        writer.flush()


def add_default_callback(trainer: ModuleType, callback: type) -> None:
    """transformers has no other way to give a callback to every Trainer."""
    trainer.DEFAULT_CALLBACKS.append(callback)


def _patch_tensorboard(module: ModuleType, on_logged: OnLogged) -> None:
    def add_scalar(writer: Any, tag: str, scalar_value: Any, global_step: Any = None, *_: Any, **__: Any) -> Logged:
        _writers.add(writer)
        is_placeholder = tag == "hp_metric" and scalar_value == -1  # Lightning's logger begins each run with it
        return () if is_placeholder else [({tag: scalar_value}, global_step)]

    def add_scalars(
        writer: Any, main_tag: str, tag_scalar_dict: Any, global_step: Any = None, *_: Any, **__: Any
    ) -> Logged:
        _writers.add(writer)
        return [({f"{main_tag}/{tag}": value for tag, value in tag_scalar_dict.items()}, global_step)]

    _wrap(module.SummaryWriter, [add_scalar, add_scalars], "tensorboard", on_logged)


def _patch_wandb(module: ModuleType, on_logged: OnLogged) -> None:
    def log(run: Any, data: Any, step: Any = None, *_: Any, **__: Any) -> Logged:
        # Lightning's logger adds its counter to every call.
        return [({name: value for name, value in _flattened(data) if name != "trainer/global_step"}, step)]

    _wrap(module.Run, [log], "wandb", on_logged)


def _flattened(data: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """With the names that W&B shows."""
    for name, value in data.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _patch_mlflow(module: ModuleType, on_logged: OnLogged) -> None:
    """`mlflow.log_metric`, `mlflow.log_metrics` and autologging all end in these two. They turn no step into 0."""

    def log_metric(
        client: Any, run_id: str, key: str, value: Any, timestamp: Any = None, step: Any = None, *_: Any, **__: Any
    ) -> Logged:
        return [({key: value}, step or None)]

    def log_batch(client: Any, run_id: str, metrics: Any = (), *_: Any, **__: Any) -> Logged:
        # A thread of MLflow's logs the system's load, also while the script hangs.
        return [({each.key: each.value}, each.step or None) for each in metrics if not each.key.startswith("system/")]

    _wrap(module.MlflowClient, [log_metric, log_batch], "mlflow", on_logged)


def _wrap(owner: type, readers: list[Callable[..., Logged]], source: str, on_logged: OnLogged) -> None:
    """Each reader has the name and the arguments of the method that it is for."""

    def wrapped(method: Callable[..., Any], reader: Callable[..., Logged]) -> Callable[..., Any]:
        @functools.wraps(method)
        def log_and_tell(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            if sys.modules.keys().isdisjoint(_HANDING_ON) or not _is_handed_on(inspect.currentframe()):
                on_logged(source, functools.partial(reader, *args, **kwargs))
            return result

        return log_and_tell

    for reader in readers:
        setattr(owner, reader.__name__, wrapped(getattr(owner, reader.__name__), reader))


def _is_handed_on(frame: FrameType | None) -> bool:
    for _ in range(_MOST_FRAMES):
        if not (frame := frame and frame.f_back):
            break
        if frame.f_globals.get("__name__") in _HANDING_ON:
            return True
    return False


PATCHES: dict[str, Callable[..., None]] = {
    "torch.utils.tensorboard.writer": _patch_tensorboard,
    "tensorboardX.writer": _patch_tensorboard,
    "wandb.sdk.wandb_run": _patch_wandb,
    "mlflow.tracking.client": _patch_mlflow,
}
