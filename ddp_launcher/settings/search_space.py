"""`hydra.sweeper.search_space`, the form that Hydra's Optuna sweeper had before `params`, as overrides."""

from typing import Any

from omegaconf import OmegaConf

from ddp_launcher.errors import LauncherError


def as_overrides(space: Any) -> list[str]:
    entries: Any = OmegaConf.to_container(space, resolve=True) if OmegaConf.is_config(space) else space
    if not isinstance(entries, dict):
        raise LauncherError(f"hydra.sweeper.search_space={space} is not valid. Use hydra.sweeper.params.")
    return [f"{key}={_as_sweep(key, entry)}" for key, entry in entries.items()]


def _as_sweep(key: str, entry: Any) -> str:
    match entry:
        case {"type": "categorical", "choices": [_, *_] as choices}:
            # Unquoted, because Hydra's sweeper hands a choice such as "[64,64]" to the job as a list.
            return f"choice({','.join('null' if choice is None else str(choice) for choice in choices)})"
        case {"type": "int" | "float" as kind, "low": int() | float() as low, "high": int() | float() as high} if (
            entry.keys() <= {"type", "low", "high", "log", "step"} and isinstance(entry.get("step") or 0, int | float)
        ):
            number, step = int if kind == "int" else float, entry.get("step")
            if entry.get("log") or not step:
                interval = f"{kind}(interval({low},{high}))"
                return f"tag(log,{interval})" if entry.get("log") else interval
            # `high` is included, and a range's end is not. The margin is above the rounding of a sum of steps.
            end = int(high) + 1 if kind == "int" else high + step / 1000
            return f"range({number(low)},{end:.15g},{number(step)})"
    raise LauncherError(
        f"hydra.sweeper.search_space.{key}={entry} is not valid. Use type: categorical with a list of choices, "
        "or type: int or float with numbers as low and high, and optionally log or step."
    )
