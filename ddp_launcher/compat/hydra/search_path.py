"""Letting Hydra read its configs from copies. A SearchPathPlugin would miss the entries of `hydra.searchpath`."""

import copy
import os
from collections.abc import Callable
from typing import Any

from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource

from ddp_launcher.system.private_names import require


def check_support() -> None:
    require("hydra-core", ConfigRepository, "initialize_sources")
    require("hydra-core", FileConfigSource, "load_config")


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


def before_each_file(action: Callable[[str], None]) -> None:
    """`action` gets the path of each config file that Hydra is about to read, with its links still in it."""
    load = FileConfigSource.load_config

    def act_and_load(source: FileConfigSource, config_path: str) -> Any:
        action(os.path.join(source.path, config_path.removesuffix(".yaml") + ".yaml"))
        return load(source, config_path)

    FileConfigSource.load_config = act_and_load  # type: ignore[method-assign,assignment]
