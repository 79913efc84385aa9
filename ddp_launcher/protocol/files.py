"""What a rank tells the coordinator about the files that it uses."""

from dataclasses import dataclass
from enum import Enum, auto


class FileUse(Enum):
    READ = auto()
    WRITE = auto()
    LEAVE = auto()  # the rank has written over the file, and now exits
    REMOVE = auto()
    CACHE = auto()  # used in a way that is safe to share


@dataclass(frozen=True)
class FileUsed:
    use: FileUse
    path: str  # absolute, and without symbolic links
    is_on_shared_disk: bool  # on the file system of the sweep's folder, so the path means one file on all nodes
    is_in_job_folder: bool = False
    old_digest: str | None = None  # of what the file holds just before this use
    new_digest: str | None = None  # of what it holds afterwards, which is known only if it is renamed into place
    locks: frozenset[str] = frozenset()  # the paths of the locks that the rank holds
    is_checkpoint: bool = False  # the rank reads it, and it holds an optimizer's state
