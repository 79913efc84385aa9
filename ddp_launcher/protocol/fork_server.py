"""Between a node and its fork servers."""

from dataclasses import dataclass

from ddp_launcher.protocol.program import Libraries


@dataclass(frozen=True)
class Preload:
    """A fork server's orders. With `warm` off it imports nothing, and its ranks exec a new interpreter."""

    warm: bool
    libraries: Libraries
    per_rank: frozenset[str]
    open_files: int
    is_final: bool = True  # if not, further libraries follow; see node/fork_server/head_start.py


@dataclass(frozen=True)
class Preloaded:
    unsafe: dict[str, str]  # module -> why ranks must import it themselves; any entry spoils the fork server
    failed: dict[str, str]  # module -> its error


@dataclass(frozen=True)
class DependsOn:
    """Asks a fork server whether its imports may have read a variable."""

    name: str


@dataclass(frozen=True)
class Fork:
    """Asks a fork server for a supervisor. The supervisor's end of a connection follows."""


@dataclass(frozen=True)
class KillOrphans:
    """Asks a fork server to end what a dead supervisor has left."""

    supervisor: int
