"""Reading each config file once in a sweep: composing is faster, and an edit changes no later batch."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from hydra.core.config_loader import ConfigLoader


@contextlib.contextmanager
def remembering_configs(loader: ConfigLoader) -> Iterator[None]:
    # On Hydra 1.4, the loader's own get_sources() gives copies that composing does not use.
    sources: list[Any] = getattr(loader, "repository", loader).get_sources()
    for source in sources:
        source.load_config = _remembering(source.load_config)
    try:
        yield
    finally:
        for source in sources:
            del source.load_config


def _remembering(load: Callable[[str], Any]) -> Callable[[str], Any]:
    # Pickled, because Hydra changes what it is given.
    loaded: dict[str, bytes] = {}

    def load_config(config_path: str) -> Any:
        if config_path in loaded:
            return pickle.loads(loaded[config_path])
        result = load(config_path)
        with contextlib.suppress(Exception):  # a structured config may hold anything
            loaded[config_path] = pickle.dumps(result)
        return result

    return load_config
