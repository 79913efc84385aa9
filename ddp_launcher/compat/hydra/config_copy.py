"""Copying configs quickly. Hydra copies a job's config many times: this saves 7 ms in composing alone."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, ListConfig, Node, OmegaConf

from ddp_launcher.compat.patching import replaced

_NODE_FIELDS = {"_content", "_flags_cache", "_metadata", "_parent"}
_MUTABLE_METADATA = {"flags", "resolver_cache"}


@contextlib.contextmanager
def quick_copies() -> Iterator[None]:
    """Within it, `copy.deepcopy` gives the same config several times faster."""
    with contextlib.ExitStack() as stack:
        if is_safe():
            for kind in (DictConfig, ListConfig):
                stack.enter_context(replaced(kind, "__deepcopy__", _deepcopy))
        yield


@functools.cache
def is_safe() -> bool:
    """Whether this OmegaConf's nodes hold exactly the fields that `_copy_node` knows. If not, it copies by itself."""

    def fields_to_copy(metadata: object) -> set[str]:
        return {name for name, value in vars(metadata).items() if copy.deepcopy(value) is not value}

    sample = OmegaConf.create({"list": [1]})
    return all(
        vars(node).keys() == _NODE_FIELDS and fields_to_copy(vars(node)["_metadata"]) == _MUTABLE_METADATA
        for node in (sample, sample.list)
    )


def _deepcopy(config: Node, memo: dict[int, Any]) -> Node:
    return _copy_node(config, vars(config)["_parent"], memo)


def _copy_node(node: Node, parent: Node | None, memo: dict[int, Any]) -> Node:
    """Skips what makes OmegaConf's copy slow: it builds and validates an empty node, then deep-copies the metadata."""
    twin: Node = _shallow_copy(node)
    state = twin.__dict__
    state["_parent"], state["_flags_cache"] = parent, None
    state["_metadata"] = metadata = _shallow_copy(state["_metadata"])
    metadata.flags = dict(metadata.flags)
    cache = metadata.resolver_cache
    metadata.resolver_cache = copy.deepcopy(cache, memo) if cache else cache.copy()
    content = state.get("_content")
    if isinstance(content, dict):
        state["_content"] = {key: _copy_node(child, twin, memo) for key, child in content.items()}
    elif isinstance(content, list):
        state["_content"] = [_copy_node(child, twin, memo) for child in content]
    elif content is not None and isinstance(content, Node):  # a union
        state["_content"] = _copy_node(content, twin, memo)
    return twin


def _shallow_copy(item: Any) -> Any:
    twin = object.__new__(type(item))
    twin.__dict__.update(item.__dict__)
    return twin
