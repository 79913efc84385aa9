"""What a sweeper optimises, as far as its settings say."""

from typing import Any

from omegaconf import DictConfig, OmegaConf

from ddp_launcher.settings import parsers


def objectives(config: DictConfig) -> tuple[list[str], list[str]]:
    """The directions and the metrics. Both are empty for a sweeper without such settings."""
    sweeper: Any = config.hydra.sweeper

    def listed(name: str) -> list[str]:
        value = sweeper.get(name) if sweeper else None
        items = [] if value is None else value if OmegaConf.is_list(value) else [value]
        return [str(getattr(item, "name", item)) for item in items]  # Hydra's Optuna sweeper has an enum

    return listed("direction"), listed("metric")


def for_each(config: DictConfig) -> list[str]:
    """`hydra.sweeper.for_each`, which only `ddp_optuna` has."""
    keys = OmegaConf.select(config, "hydra.sweeper.for_each")
    keys = list(keys) if OmegaConf.is_list(keys) else keys
    return list(dict.fromkeys(parsers.KEYS.check("hydra.sweeper.for_each", keys))) if keys else []


def budget(config: DictConfig) -> float | None:
    seconds = OmegaConf.select(config, "hydra.sweeper.budget_s")
    return None if seconds is None else float(parsers.seconds(zero=False).check("hydra.sweeper.budget_s", seconds))


def objective_rule(config: DictConfig) -> str | None:
    """`hydra.sweeper.objective`, which only `ddp_optuna` has."""
    sweeper: Any = config.hydra.sweeper
    return str(sweeper.objective) if sweeper and "objective" in sweeper else None
