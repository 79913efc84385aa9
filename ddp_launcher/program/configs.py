"""Working with Hydra's configs: sending them between processes, overriding and resolving their values."""

import contextlib
import os
import pickle
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf, flag_override

from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.program import pickling
from ddp_launcher.protocol.program import Script


def pack(config: DictConfig, script: Script | None) -> bytes:
    """A packed config takes 3 KB, against 90 KB as objects."""
    return zlib.compress(pickling.dumps(config, script), 1)


def unpack(packed: bytes) -> DictConfig:
    config: DictConfig = pickle.loads(zlib.decompress(packed))
    return config


def drop_hydra_node(config: DictConfig) -> DictConfig:
    """Turn a job's full config into the one that the task gets, in place."""
    with flag_override(config, ["readonly", "struct"], False):
        del config["hydra"]
    return config


def changes_directory(config: DictConfig) -> bool:
    """Unset, `hydra.job.chdir` means yes for an app that asks for Hydra 1.1's behaviour."""
    chdir = config.hydra.job.chdir
    return bool(chdir) if chdir is not None else str(config.hydra.runtime.get("version_base")) == "1.1"


@contextlib.contextmanager
def in_working_directory(config: DictConfig) -> Iterator[None]:
    """Change the working directory as `run_job` does around the task."""
    before = os.getcwd() if changes_directory(config) else None
    if before:
        os.chdir(config.hydra.runtime.output_dir)
    try:
        yield
    finally:
        if before:
            os.chdir(before)


def as_literal(text: str) -> str:
    """Escape resolved text, so that a config gives it back as it is."""
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + "\\${", text)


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


def as_saved(config: DictConfig) -> dict[str, Any]:
    """As Hydra would write it into `.hydra/config.yaml`."""
    plain: Any = OmegaConf.to_container(OmegaConf.create(OmegaConf.to_yaml(config)))
    return {key: value for key, value in plain.items() if key != "hydra"}


def paths_into(config: DictConfig, folder: str, apart_from: str, cwd: str = "") -> list[tuple[Any, Any, str]]:
    """The values of a job's config that lead into `folder`, but not into the other. No resolver of the user's runs.

    Each comes as its section, its key there, and its path relative to `folder`.
    """
    root, other, found = Path(folder).resolve(), Path(apart_from).resolve(), []
    if Path(cwd).resolve().is_relative_to(root):  # any word would lead there
        return []
    sections: list[Any] = [config]

    def read_variable(name: str, default: object = "unset") -> object:
        return os.environ.get(name, default)

    with hydra_state.current_job(config), hydra_state.symbolic_resolvers(read_variable):
        for section in sections:
            for key in range(len(section)) if OmegaConf.is_list(section) else list(section):
                with contextlib.suppress(Exception):  # a value that cannot be resolved is the task's business
                    if OmegaConf.is_config(value := section[key]):
                        is_own = not (OmegaConf.is_interpolation(section, key) or value is config.hydra)
                        sections += [value] * is_own
                    else:
                        path = Path(cwd, Path(value).expanduser()).resolve()
                        # The other folder may hold this one, as a sweep's folder does if a single job has it.
                        is_in_other = path.is_relative_to(other) and other not in root.parents
                        if path.is_relative_to(root) and not is_in_other:
                            found.append((section, key, os.path.relpath(path, root)))
    return found


def resolve_references(node: Any, keys: Any, path: str = "") -> Iterator[tuple[str, object]]:
    """The path and the value of each interpolation at or below these keys."""
    for key in keys:
        with contextlib.suppress(Exception):  # a value that cannot be resolved is the task's business, if it reads it
            value = node[key]
            is_container = OmegaConf.is_config(value)
            if OmegaConf.is_interpolation(node, key):
                yield f"{path}.{key}", OmegaConf.to_container(value, resolve=True) if is_container else value
            elif is_container:
                inner = list(value) if isinstance(value, DictConfig) else range(len(value))
                yield from resolve_references(value, inner, f"{path}.{key}")
