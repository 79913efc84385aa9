"""Dotted keys of a config, as overrides and settings name them."""

from collections.abc import Iterable


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def split_keys(written: str) -> list[str]:
    """From an option's `a,b`, or from `[a,b]` as Hydra has it."""
    inner = written.strip("[] ") if written.lstrip().startswith("[") else written
    return [key.strip() for key in inner.split(",")]


def is_seed(key: str) -> bool:
    """By its name alone, so only for a hint."""
    return key.rpartition(".")[2] in ("seed", "random_seed")


def is_under(key: str, sections: Iterable[str]) -> bool:
    """Whether the key is one of these, or lies inside one, as `wandb.name` does in `wandb`."""
    return any(key == section or key.startswith((f"{section}.", f"{section}/")) for section in sections)
