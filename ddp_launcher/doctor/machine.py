"""The versions and the cards, without anything that names the user or the machine."""

import importlib.metadata
import os
import platform
import sys
from collections import Counter

from ddp_launcher.node import cards

_PACKAGES = ("hydra-ddp-launcher", "torch", "hydra-core", "omegaconf", "joblib", "nvidia-ml-py", "optuna", "ray")


def versions() -> dict[str, str]:
    is_conda = os.path.isdir(os.path.join(sys.base_prefix, "conda-meta"))
    found = {
        "system": f"{platform.system()} {platform.release()} {platform.machine()} {' '.join(platform.libc_ver())}",
        "Python": platform.python_version() + " (conda)" * is_conda,
    }
    for name in _PACKAGES:
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            found[name] = "not installed"
    builds = {"CUDA": cards.torch_build("cuda"), "ROCm": cards.torch_build("hip"), "XPU": cards.torch_build("xpu")}
    found["torch"] += f", for {next((f'{name} {build}' for name, build in builds.items() if build), 'the CPU')}"
    return found


def describe_cards() -> dict[str, str]:
    if amd := cards.amd():
        return {"cards": f"{len(amd)} x AMD"}
    if (survey := cards.nvidia()) is None:
        return {"cards": "none (no NVIDIA driver)"}
    models = Counter(card.model + " in MIG mode" * (card.instances is not None) for card in survey.cards)
    notes = [f"{count} x {model}" for model, count in models.items()]
    notes += [f"{survey.forbidden} that this process may not use"] * bool(survey.forbidden) + list(survey.faults)
    busy = sum(bool(card.memory_by_pid) for card in survey.cards)
    notes += [f"{busy} in use by other programs"] * bool(busy)
    return {"cards": "; ".join(notes) or "none", "driver": cards.nvidia_driver()}
