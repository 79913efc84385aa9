"""Letting Hydra read its configs from copies. A plugin could change the search path, but not what is added later."""

from typing import Any

from hydra._internal.config_repository import ConfigRepository
from hydra.core.config_search_path import SearchPathElement

from ddp_launcher.system.private_names import require


def check_support() -> None:
    require("hydra-core", ConfigRepository, "initialize_sources")


def redirect_sources(copies: dict[str, str]) -> None:
    """`copies` has folders by the entries that they stand for, such as `file:///project/conf` or `pkg://app.conf`."""
    check_support()
    initialize = ConfigRepository.initialize_sources

    class Redirected:
        def __init__(self, search_path: Any) -> None:
            self._elements = search_path.get_path()

        def get_path(self) -> list[SearchPathElement]:
            return [SearchPathElement(each.provider, _copy_of(each.path, copies)) for each in self._elements]

    def with_copies(repository: Any, config_search_path: Any) -> None:
        redirected: Any = Redirected(config_search_path)
        initialize(repository, redirected)

    ConfigRepository.initialize_sources = with_copies  # type: ignore[method-assign,assignment]


def _copy_of(entry: str, copies: dict[str, str]) -> str:
    copy = copies.get(entry if "://" in entry else f"file://{entry}")
    return f"file://{copy}" if copy else entry
