"""The sweep's own config, from which Hydra composes each job's."""

from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf, flag_override

from ddp_launcher.program.configs import as_literal


def as_override_value(text: str) -> str:
    """Quotes text so that it stays as it is through Hydra's parser and OmegaConf's interpolation."""
    return QuotedString(as_literal(text), Quote.single).with_quotes()


def override_for_sweep(master: DictConfig, values: dict[str, Any]) -> None:
    """Sets keys under `hydra` for the sweep and all its jobs, as if the user had typed them."""
    with flag_override(master.hydra, "readonly", False):
        for key, value in values.items():
            is_text = isinstance(value, str)
            OmegaConf.update(master.hydra, key, as_literal(value) if is_text else value)
            master.hydra.overrides.hydra.append(f"hydra.{key}={as_override_value(value) if is_text else value}")
