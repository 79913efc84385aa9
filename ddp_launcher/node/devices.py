"""The names of this machine's GPUs, and the cards that they stand for. CUDA is never initialised."""

import functools
import logging
import re
import socket
from collections.abc import Mapping, Sequence

from ddp_launcher.errors import LauncherError
from ddp_launcher.node import cards
from ddp_launcher.node.cards import Card
from ddp_launcher.settings.variables import DEVICE_LISTS, ROCR_LIST, device_names, sees_only_own_gpus

log = logging.getLogger(__name__)

# A scheduler may number each allocation's cards from 0.
_ALLOCATIONS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID")


def choose_pool(chosen: tuple[str, ...] | None, environ: Mapping[str, str]) -> tuple[str, ...]:
    if chosen is None:
        if cards.has_xpu():
            log.warning(
                "Intel GPUs (XPU) are not leased: every job sees all of them. Set hydra.launcher.n_jobs=1, or give "
                "each job its own in hydra.job.env_set.ZE_AFFINITY_MASK. hydra.launcher.devices=[] ends this warning."
            )
        return find_devices(environ)
    variable = next((name for name in DEVICE_LISTS if name in environ), None)
    if variable and (visible := device_names(environ[variable])) and not set(chosen) <= set(visible):
        log.warning(
            f"hydra.launcher.devices=[{','.join(chosen)}] reaches outside {variable}={environ[variable]}. "
            "Its entries replace that list, and do not count within it."
        )
    return chosen


def find_devices(environ: Mapping[str, str]) -> tuple[str, ...]:
    for variable in DEVICE_LISTS:
        if variable in environ:
            return device_names(environ[variable])
    if ROCR_LIST in environ:
        # It stays in force for the ranks, and a lease counts within it.
        return _numbered(len(device_names(environ[ROCR_LIST])))
    return _nvidia_devices() or _numbered(len(cards.amd()))


def identify(names: Sequence[str], environ: Mapping[str, str]) -> dict[str, str]:
    """For each name, a text that is equal wherever on this machine the same card is meant, and fit for a file name."""
    found = _look_up(names, environ)
    identities = {name: found[name].identity if name in found else _stand_in(name, environ) for name in names}
    return {name: re.sub(r"[^\w.-]", "_", identity) for name, identity in identities.items()}


def used_by_others(names: Sequence[str], environ: Mapping[str, str]) -> set[str]:
    """Those on which any process computes now, our own ranks included, as far as the driver tells."""
    return {name for name, card in _look_up(names, environ).items() if card.is_busy}


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _nvidia_devices() -> tuple[str, ...]:
    survey = cards.nvidia()
    for fault in survey.faults:
        log.warning(f"{fault}. The pool goes without; hydra.launcher.devices can name the GPUs to use.")
    if not (survey.faults or survey.forbidden or any(card.instances is not None for card in survey.cards)):
        return _numbered(len(survey.cards))
    # Where cards are missing or split, NVML's numbers are not CUDA's.
    usable = [each for card in survey.cards for each in ([card] if card.instances is None else card.instances)]
    if survey.cards and not usable:
        raise LauncherError(
            "The GPUs are in MIG mode, and have no instance that this process may use. "
            "Create one, or run on the CPU with hydra.launcher.devices=[]."
        )
    return tuple(card.uuid for card in usable)


def _look_up(names: Sequence[str], environ: Mapping[str, str]) -> dict[str, Card]:
    if not names:
        return {}
    if nvidia := cards.nvidia().cards:
        named = [each for card in nvidia for each in (card, *(card.instances or ()))]
        ordered = _in_cuda_order(nvidia, environ) if any(map(str.isdecimal, names)) else []
        numbered = [card.instances[0] if card.instances else card for card in ordered]
    else:
        named = numbered = cards.amd()
        if ROCR_LIST in environ:
            numbered = [card for name in device_names(environ[ROCR_LIST]) if (card := _find(name, named, named))]
    return {name: card for name in names if (card := _find(name, numbered, named))}


def _find(name: str, numbered: list[Card], named: list[Card]) -> Card | None:
    if name.isdecimal():
        return numbered[int(name)] if int(name) < len(numbered) else None
    matches = [card for card in named if card.uuid.lower().startswith(name.lower())]  # CUDA takes a UUID's beginning
    return matches[0] if len(matches) == 1 else None


def _in_cuda_order(by_bus: list[Card], environ: Mapping[str, str]) -> list[Card]:
    """By default CUDA puts the fastest first, by a rule that it does not publish. Equal cards stay in bus order."""
    if environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({card.model for card in by_bus}) == 1:
        return by_bus
    _warn_of_guess()
    return sorted(by_bus, key=lambda card: card.speed, reverse=True)


@functools.cache
def _warn_of_guess() -> None:
    log.warning(
        "This machine has GPUs of different models, which CUDA may number unlike nvidia-smi, so it is a guess which "
        "card a number means. Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or name the devices by UUID."
    )


def _stand_in(name: str, environ: Mapping[str, str]) -> str:
    """Without a driver's word, a name means the same card only among processes that count alike."""
    within = device_names(environ.get(ROCR_LIST, ""))
    if name.isdecimal() and int(name) < len(within) and environ[ROCR_LIST] != environ.get("CUDA_VISIBLE_DEVICES"):
        name = within[int(name)]
    if name.startswith(("GPU-", "MIG-")):
        return name
    scope = [
        socket.gethostname(),
        *map(environ.get, _ALLOCATIONS),
        environ.get("SLURM_STEP_GPUS") or environ.get("SLURM_JOB_GPUS"),  # the node's own numbers for them
        f"task{environ.get('SLURM_PROCID')}" if sees_only_own_gpus(environ) else None,
    ]
    return "-".join([*filter(None, scope), name])
