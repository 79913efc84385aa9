"""Whether a project is still the same code after files were added to it, such as a script that plots its results."""

import os
import re
from collections.abc import Mapping

_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+\S+[ \t]+)?import\b[ \t]*(?:\([^)]*|(?:.*\\\r?\n)*.*)", re.MULTILINE)


def is_same_code(one: Mapping[str, bytes], other: Mapping[str, bytes]) -> bool:
    """Takes sources by relative path. One version may have further files, if no file of the other imports them.

    A config may name such a file in a `_target_`, but only a job of the version that has the file can have run it.
    """
    fewer, more = sorted((one, other), key=len)
    if any(more.get(path) != source for path, source in fewer.items()):
        return False
    further = {_module_path(path) for path in more.keys() - fewer.keys()}
    if not further:
        return True
    if further & set(map(_module_path, fewer)):  # `model/__init__.py` hides `model.py`
        return False
    # An import may be optional, as in `try: import local_settings`, or may have found a library of that name before.
    statements = b" ".join(statement for source in fewer.values() for statement in _IMPORT.findall(source))
    imported = set(re.findall(r"\w+", statements.decode(errors="replace")))
    return imported.isdisjoint(map(os.path.basename, further))


def _module_path(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__")
