"""Letting Hydra read its configs from copies. A SearchPathPlugin would miss the entries of `hydra.searchpath`."""

import copy
from typing import Any

from hydra._internal.config_repository import ConfigRepository

from ddp_launcher.system.private_names import require


def check_support() -> None:
    require("hydra-core", ConfigRepository, "initialize_sources")


def redirect_sources(copies: dict[str, str]) -> None:
    """`copies` maps a search path entry to its copy's folder. An entry is `file:///conf` or `pkg://app.conf`."""
    check_support()
    initialize = ConfigRepository.initialize_sources

    def with_copies(repository: Any, config_search_path: Any) -> None:
        redirected = copy.deepcopy(config_search_path)
        for element in redirected.get_path():
            if folder := copies.get(element.path if "://" in element.path else f"file://{element.path}"):
                element.path = f"file://{folder}"
        initialize(repository, redirected)

    ConfigRepository.initialize_sources = with_copies  # type: ignore[method-assign,assignment]
