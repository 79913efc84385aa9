"""Configs for Hydra's Optuna sweeper and submitit launcher often repeat the plugin's `_target_` line.

After the defaults list has chosen our plugin, that line would still make Hydra build the other plugin's class, with
our settings. No code of ours runs in between, so we wrap the call in which Hydra builds the sweeper and its launcher.
In that call Hydra also resolves every setting, even those of submitit's that our launcher ignores.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hydra.core.plugins import Plugins
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

from ddp_launcher.errors import LauncherError
from ddp_launcher.settings.submitit import ignored_by

_OLD_PACKAGES = ("hydra_plugins.hydra_optuna_sweeper.", "hydra_plugins.hydra_submitit_launcher.")
_OUR_PACKAGE = "hydra_plugins.hydra_ddp_launcher."


@functools.cache
def install() -> None:
    """Called when Hydra loads one of our configs, so an app that chooses none of them is not patched."""
    instantiate_sweeper = Plugins.instantiate_sweeper

    @functools.wraps(instantiate_sweeper)
    def with_our_targets(self: Plugins, *, config: DictConfig, **others: Any) -> Any:
        with (
            _our_target(config.hydra.sweeper),
            _our_target(config.hydra.launcher),
            _without_dead_references(config.hydra.launcher),
        ):
            return instantiate_sweeper(self, config=config, **others)

    Plugins.instantiate_sweeper = with_our_targets  # type: ignore[method-assign]


@contextmanager
def _our_target(node: DictConfig | None) -> Iterator[None]:
    """The old line comes back afterwards, since Hydra 1.4 refuses jobs whose config differs there from the sweep's."""
    chosen = getattr(OmegaConf.get_type(node), "_target_", None)  # the node's class is the defaults list's choice
    if not (node and str(chosen).startswith(_OUR_PACKAGE) and str(node._target_).startswith(_OLD_PACKAGES)):
        yield
        return
    written = node._target_
    with read_write(node):
        node._target_ = chosen
    try:
        yield
    finally:
        with read_write(node):
            node._target_ = written


@contextmanager
def _without_dead_references(launcher: DictConfig | None) -> Iterator[None]:
    """Blanks the ignored settings that have no value. For any other, Hydra's error would not name the setting."""
    if not (launcher and str(launcher._target_).startswith(_OUR_PACKAGE)):
        yield
        return
    written: Any = OmegaConf.to_container(launcher)
    dead = {name: reason for name in written if (reason := _why_dead(launcher, name))}
    ignored = dead.keys() & ignored_by(launcher._target_)
    with read_write(launcher):
        launcher.update(dict.fromkeys(ignored))
    try:
        yield
    except OmegaConfBaseException as error:
        for name in dead.keys() - ignored:
            if dead[name] in str(error):
                raise LauncherError(f"hydra.launcher.{name} has no value: {dead[name]}") from None
        raise
    finally:
        with read_write(launcher):
            launcher.update({name: written[name] for name in ignored})


def _why_dead(node: DictConfig, name: str) -> str | None:
    try:
        if OmegaConf.is_config(value := node.get(name)):
            OmegaConf.to_container(value, resolve=True)
    except OmegaConfBaseException as error:
        return str(error).splitlines()[0]
    return None
