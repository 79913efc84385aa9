"""Device names, as in CUDA_VISIBLE_DEVICES, and the cards that they stand for.

Where no driver lists the cards, names are taken on trust.
"""

import functools
import itertools
import logging
import os
import re
import socket
from collections.abc import Mapping, Sequence

from ddp_launcher.errors import LauncherError
from ddp_launcher.node import cards
from ddp_launcher.node.cards import Card
from ddp_launcher.settings.variables import DEVICE_LISTS, DEVICE_ORDER, ROCR_LIST, device_names, sees_only_own_gpus

log = logging.getLogger(__name__)

# A scheduler may number each allocation's cards from 0.
_ALLOCATIONS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID")
# Slurm sets these where it has given parts of one card to several allocations: with gres/shard, and with gres/mps.
_SLURM_SHARING = ("SLURM_SHARDS_ON_NODE", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")


def choose_pool(chosen: tuple[str, ...] | None, environ: Mapping[str, str]) -> tuple[str, ...]:
    """`chosen` is the `devices` setting."""
    if chosen is None:
        if cards.has_xpu():
            log.warning(
                "Intel GPUs (XPU) are not leased: every job sees all of them. Set hydra.launcher.n_jobs=1, or give "
                "each job its own in hydra.job.env_set.ZE_AFFINITY_MASK. hydra.launcher.devices=[] ends this warning."
            )
        return find_devices(environ)
    if replaced := check_against_inherited(chosen, environ):
        log.info(f"{_as_setting(chosen)} replaces {replaced}.")
    _refuse_missing(_as_setting(chosen), chosen, environ)
    return chosen


def check_against_inherited(chosen: tuple[str, ...], environ: Mapping[str, str]) -> str | None:
    """Refuses numbers that could mean two things. Returns the inherited list if `chosen` goes beyond it."""
    variable = next((name for name in DEVICE_LISTS if name in environ), None)
    if not (variable and (visible := device_names(environ[variable]))) or set(chosen) <= set(visible):
        return None
    inherited = f"{variable}={environ[variable]}"
    if all(name.isdecimal() and int(name) < len(visible) for name in chosen):
        raise LauncherError(
            f"{_as_setting(chosen)} can mean the machine's own numbers, or places within {inherited}. For those "
            f"places, write {_as_setting([visible[int(name)] for name in chosen])}. "
            f"For the machine's numbers, unset {variable}."
        )
    return inherited


def _as_setting(devices: Sequence[str]) -> str:
    return f"hydra.launcher.devices=[{','.join(devices)}]"


def refuse_own_context_outside(chosen: tuple[str, ...], environ: Mapping[str, str]) -> None:
    """For a launcher that has run the start of the script before it could know `devices`."""
    survey = cards.nvidia()
    every = [each for card in cards.amd() or (survey.cards if survey else []) for each in card.instances or [card]]
    if held := {card.identity for card in every if os.getpid() in card.memory_by_pid}:
        setting = _as_setting(chosen)
        if held - {card.identity for card in (_look_up(chosen, environ) or {}).values()}:
            raise LauncherError(
                f"The script uses a GPU outside {setting} before it enters Hydra, when the config is not known yet. "
                f"Move that code into the @hydra.main function, or add '{setting}' to the command."
            )


def check_env_set(env_set: Mapping[str, str], environ: Mapping[str, str]) -> None:
    """Refuse a job whose own device list names a GPU that this machine lacks."""
    for variable in DEVICE_LISTS:
        if variable in env_set:
            _check_list(variable, env_set[variable], environ.get(ROCR_LIST))


@functools.cache  # or a grid would open the driver once for each of its jobs
def _check_list(variable: str, value: str, rocr_list: str | None) -> None:
    environ = {} if rocr_list is None else {ROCR_LIST: rocr_list}
    _refuse_missing(f"hydra.job.env_set.{variable}={value}", device_names(value), environ)


def find_devices(environ: Mapping[str, str]) -> tuple[str, ...]:
    for variable in DEVICE_LISTS:
        if variable in environ:
            return _before_first_missing(variable, environ)
    if ROCR_LIST in environ:
        # It stays in force for the ranks, and a lease counts within it.
        listed = _numbered(len(device_names(environ[ROCR_LIST])))
        return listed[: len(listed) - len(_missing(listed, environ))]
    return _numbered(len(cards.amd())) or _nvidia_devices()


def identify(names: Sequence[str], environ: Mapping[str, str]) -> dict[str, str]:
    """For each name, the card's identity. Sweeps of this machine take turns at devices with the same identity."""
    found = _look_up(names, environ) or {}
    identities = {name: found[name].identity if name in found else _identity_by_name(name, environ) for name in names}
    # Allocations to which Slurm has given parts of one card are meant to use it at the same time.
    suffix = f"-{environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in environ and environ.keys() & _SLURM_SHARING else ""
    return {name: re.sub(r"[^\w.-]", "_", identity + suffix) for name, identity in identities.items()}


def used_by_others(names: Sequence[str], environ: Mapping[str, str]) -> set[str]:
    """The devices on which any process computes now, our own ranks included, as far as the driver tells."""
    return {name for name, memory_by_pid in processes_on(names, environ).items() if memory_by_pid}


def processes_on(names: Sequence[str], environ: Mapping[str, str]) -> dict[str, dict[int, int]]:
    """For each device that the driver knows: the bytes that each process holds there, by process id."""
    return {name: card.memory_by_pid for name, card in (_look_up(names, environ) or {}).items()}


def _before_first_missing(variable: str, environ: Mapping[str, str]) -> tuple[str, ...]:
    """CUDA ends a list at the first entry that is no card. A job that was leased a later one would get no GPU."""
    names = device_names(environ[variable])
    if missing := _missing(names, environ):
        names = names[: names.index(missing[0])]
        log.warning(
            f"This machine has no GPU {missing[0]}, so {variable}={environ[variable]} ends there, as it does for "
            f"CUDA. Jobs run on {','.join(names) or 'the CPU'}."
        )
    return names


def _refuse_missing(setting: str, names: Sequence[str], environ: Mapping[str, str]) -> None:
    if missing := _missing(names, environ):
        present = find_devices({name: value for name, value in environ.items() if name not in DEVICE_LISTS})
        advice = f"Choose among {','.join(present)}." if present else "This process may use no GPU."
        raise LauncherError(f"{setting} names GPUs that {socket.gethostname()} lacks: {','.join(missing)}. {advice}")


def _missing(names: Sequence[str], environ: Mapping[str, str]) -> list[str]:
    # Which card a number means does not matter here, so CUDA is not asked for its order.
    found = _look_up(names, {**environ, DEVICE_ORDER: "PCI_BUS_ID"})
    # NVML does not give the old form of an instance's name, MIG-GPU-<uuid>/<n>/<n>.
    return [] if found is None else [name for name in names if name not in found and not name.startswith("MIG-GPU-")]


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _nvidia_devices() -> tuple[str, ...]:
    survey = cards.nvidia()
    if survey is None:
        return ()
    if survey.faults and not survey.cards:
        raise LauncherError(
            f"{survey.faults[0]}. Name the GPUs to use, as in hydra.launcher.devices=[0,1], or run on the CPU with "
            "hydra.launcher.devices=[]."
        )
    for fault in survey.faults:
        log.warning(f"{fault}. Jobs run on the other GPUs.")
    if not (survey.faults or survey.forbidden or any(card.instances is not None for card in survey.cards)):
        return _numbered(len(survey.cards))
    # Where cards are missing or split into MIG instances, NVML's numbers are not CUDA's, so the pool has UUIDs.
    usable = [each for card in survey.cards for each in ([card] if card.instances is None else card.instances)]
    if survey.cards and not usable:
        raise LauncherError(
            "The GPUs are in MIG mode, and have no instance that this process may use. "
            "Create one, or run on the CPU with hydra.launcher.devices=[]."
        )
    return tuple(card.uuid for card in usable)


def _look_up(names: Sequence[str], environ: Mapping[str, str]) -> dict[str, Card] | None:
    """The names that stand for a card. None if no driver can tell."""
    if not names:
        return {}
    if named := cards.amd():
        numbered = named
        if ROCR_LIST in environ:
            listed = (_find(name, named, named) for name in device_names(environ[ROCR_LIST]))
            numbered = list(filter(None, itertools.takewhile(bool, listed)))
    elif (survey := cards.nvidia()) and (survey.cards or not survey.faults):
        named = [each for card in survey.cards for each in (card, *(card.instances or ()))]
        usable = [card for card in survey.cards if card.instances != ()]
        ordered = _in_cuda_order(usable, environ) if any(map(str.isdecimal, names)) else []
        numbered = [card.instances[0] if card.instances else card for card in ordered]
    else:
        return None
    return {name: card for name in names if (card := _find(name, numbered, named))}


def _find(name: str, numbered: list[Card], named: list[Card]) -> Card | None:
    if name.isdecimal():
        return numbered[int(name)] if int(name) < len(numbered) else None
    matches = [card for card in named if card.uuid.lower().startswith(name.lower())]  # CUDA takes a UUID's beginning
    return matches[0] if len(matches) == 1 else None


def _in_cuda_order(by_bus: list[Card], environ: Mapping[str, str]) -> list[Card]:
    """By default CUDA puts the fastest first, by a rule that it does not publish. Equal cards stay in bus order."""
    if environ.get(DEVICE_ORDER) == "PCI_BUS_ID" or len({card.model for card in by_bus}) <= 1:
        return by_bus
    places = {uuid: place for place, uuid in enumerate(cards.uuids_fastest_first())}
    return sorted(by_bus, key=lambda card: places.get(card.uuid, len(places)))


def _identity_by_name(name: str, environ: Mapping[str, str]) -> str:
    """Without a driver to ask, a name means the same card only among processes with the same GPU numbering."""
    within = device_names(environ.get(ROCR_LIST, ""))
    if name.isdecimal() and int(name) < len(within) and environ[ROCR_LIST] != environ.get("CUDA_VISIBLE_DEVICES"):
        name = within[int(name)]
    if name.startswith(("GPU-", "MIG-")):
        return name
    scope = [
        socket.gethostname(),
        *map(environ.get, _ALLOCATIONS),
        environ.get("SLURM_STEP_GPUS") or environ.get("SLURM_JOB_GPUS"),  # the node's own numbers for the GPUs
        f"task{environ.get('SLURM_PROCID')}" if sees_only_own_gpus(environ) else None,
    ]
    return "-".join([*filter(None, scope), name])
