"""What makes two jobs the same one, for `resume`. Stored records hold both digests, so neither may change."""

import copy
import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf, flag_override

from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.compat.hydra.config_copy import quick_copies
from ddp_launcher.program.configs import resolve_references
from ddp_launcher.settings import variables
from ddp_launcher.store.concealing import Conceal

_READS_VARIABLE = re.compile(r"\$\{oc\.env:\s*(\w+)")
_BUILDS_VARIABLE_NAME = re.compile(r"\$\{oc\.env:[^,}]*\$\{")
# This also matches a user's own variable such as MASTER_SEED. `resolved_digest` covers such variables instead.
_NOT_IN_FINGERPRINT = re.compile(
    r"(SLURM|SGE|PET|OMPI|PMI|MASTER)_.*(?<!TASK_ID)|.*_VISIBLE_DEVICES|JOB_ID|HOSTNAME|TMPDIR|DDP_JOB_NUM|PWD"
)
# These variables say where a job runs, not what it computes, so they may change before a resume.
_INCIDENTAL = re.compile(
    r"(SLURM|SGE|OMPI|PMI)_.*(?<!TASK_ID)|(PET_)?MASTER_(ADDR|PORT)|PET_(RDZV_.*|LOCAL_ADDR|NODE_RANK)"
    r"|.*_VISIBLE_DEVICES|JOB_ID|HOSTNAME|TMPDIR|PWD"
)


@dataclass(frozen=True)
class Identity:
    fingerprint: str  # of the config as it is written, and of the variables that it names in `${oc.env:NAME}`
    variables: str | None  # for the others, see `Job`
    depends_on_num: bool
    builds_variable_names: bool
    reads: frozenset[str]


def identify(config: DictConfig, num: int, environ: Mapping[str, str], conceal: Conceal) -> Identity:
    app: Any = OmegaConf.to_container(config, enum_to_str=True)
    hydra = app.pop("hydra")
    env_set = {
        name: value for name, value in hydra["job"]["env_set"].items() if not _NOT_IN_FINGERPRINT.fullmatch(name)
    }
    choices = {group: option for group, option in hydra["runtime"]["choices"].items() if not group.startswith("hydra/")}
    text = str([app, env_set])
    read = {
        name: conceal(name, environ.get(name))
        for name in _READS_VARIABLE.findall(text)
        if not _NOT_IN_FINGERPRINT.fullmatch(name)
    }
    uses_num = bool(re.search(r"\$\{(hydra[.:]job\.(num|id)|oc\.env:DDP_JOB_NUM)\b", text))
    typed = [override for override in hydra["overrides"]["hydra"] if "hydra.job.env_" in override]
    of_variables = _digest([read, typed]) if read or typed else None
    fingerprint = _digest([app, env_set, choices, read, num if uses_num else None])
    reads = _that_count([*_READS_VARIABLE.findall(text), *hydra["job"]["env_copy"]])
    return Identity(fingerprint, of_variables, uses_num, bool(_BUILDS_VARIABLE_NAME.search(text)), frozenset(reads))


def variables_named(config: DictConfig) -> set[str]:
    """The variables that the app's config names in `${oc.env:NAME}`, except those that only say where a job runs."""
    return _that_count(_READS_VARIABLE.findall(str([item for item in config.items_ex(False) if item[0] != "hydra"])))


def _that_count(names: list[str]) -> set[str]:
    return {name for name in names if not (_INCIDENTAL.fullmatch(name) or name in variables.PER_RANK)}


def combined(digest: str, more: object) -> str:
    return _digest([digest, more])


def resolved_digest(config: DictConfig, environ: Mapping[str, str], sizes: Mapping[str, int], conceal: Conceal) -> str:
    """A digest of the config's interpolations, as a rank would resolve them. `sizes` has WORLD_SIZE and the like.

    `${now:}`, custom resolvers and the job's folders give placeholders, so none of the user's code runs.
    """
    env_set = config.hydra.job.env_set
    app_keys = [key for key in config if key != "hydra"]
    names = [name for name in env_set if not _INCIDENTAL.fullmatch(name)]
    found: list[object] = [dict(env_set.items_ex(resolve=False, keys=names))]
    if "${" not in str([found, *config.items_ex(resolve=False, keys=app_keys)]):
        return _digest(found)

    def read_variable(name: str, *default: object) -> object:
        if (size := sizes.get(variables.ALIASES.get(name, name))) is not None:
            value: object = str(size)
        elif _INCIDENTAL.fullmatch(name) or (name in variables.IDENTITY and name not in sizes):
            value = "0"
        else:
            value = environ.get(name, next((item if item is None else str(item) for item in default), "unset"))
        # The variable counts even if the key that reads it cannot be resolved here.
        found.append([name, conceal(name, environ[name]) if value is environ.get(name, ...) else value])
        return value

    with quick_copies():
        config = copy.deepcopy(config)
    with flag_override(config.hydra, "readonly", False):
        hydra = config.hydra
        hydra.sweep.dir = hydra.sweep.subdir = hydra.run.dir = hydra.runtime.output_dir = hydra.runtime.cwd = "folder"
    with hydra_state.current_job(config), hydra_state.symbolic_resolvers(read_variable):
        values = [*resolve_references(config, app_keys), *resolve_references(config.hydra.job.env_set, names)]
    return _digest([sorted(set(map(_canonical, found))), dict(values)])


def _digest(value: object) -> str:
    return hashlib.sha256(_canonical(value).encode()).hexdigest()


def _canonical(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(sorted(f"{_canonical(key)}:{_canonical(item)}" for key, item in value.items())) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_canonical, value)) + "]"
    return json.dumps(value, default=str)
