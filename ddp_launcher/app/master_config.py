"""The sweep's own config, from which Hydra composes each job's."""

from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf, flag_override

from ddp_launcher.program.configs import as_literal


def as_override_value(text: str) -> str:
    """Text that stays as it is, through Hydra's parser and OmegaConf's interpolation."""
    return QuotedString(as_literal(text), Quote.single).with_quotes()


def override_for_sweep(master: DictConfig, values: dict[str, Any]) -> None:
    """As if the user had typed these, which are keys under `hydra`."""
    with flag_override(master.hydra, "readonly", False):
        for key, value in values.items():
            is_text = isinstance(value, str)
            OmegaConf.update(master.hydra, key, as_literal(value) if is_text else value)
            master.hydra.overrides.hydra.append(f"hydra.{key}={as_override_value(value) if is_text else value}")


def objectives(master: DictConfig) -> tuple[list[str], list[str]]:
    """The directions and metrics of a sweeper that has such settings."""
    sweeper: Any = master.hydra.sweeper

    def listed(name: str) -> list[str]:
        value = sweeper.get(name) if sweeper else None
        items = [] if value is None else value if OmegaConf.is_list(value) else [value]
        return [str(getattr(item, "name", item)) for item in items]  # Hydra's Optuna sweeper has an enum

    return listed("direction"), listed("metric")
