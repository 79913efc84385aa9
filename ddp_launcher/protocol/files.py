"""What a rank tells the coordinator about the files that it uses."""

from dataclasses import dataclass
from enum import Enum, auto


class FileUse(Enum):
    READ = auto()
    WRITE = auto()
    REMOVE = auto()
    CACHE = auto()  # written in a way that is safe to share


@dataclass(frozen=True)
class FileUsed:
    use: FileUse
    path: str
    is_on_shared_disk: bool  # on the file system of the sweep's folder, so the path means one file on all nodes
    digest: str | None = None  # of the content, if the file was written elsewhere and then renamed to this path
    locks: frozenset[str] = frozenset()  # the paths of the locks that the rank held as it wrote
    is_checkpoint: bool = False  # the rank reads it, and it holds an optimizer's state
