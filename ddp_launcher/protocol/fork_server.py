"""Between a node and its fork servers. The node sends one request at a time, and waits for the answer if it has one."""

from dataclasses import dataclass

from ddp_launcher.protocol.program import Libraries


@dataclass(frozen=True)
class Configure:
    """The first message. It has no answer."""

    per_rank: frozenset[str]  # variables that differ between ranks, so that no preloaded module may read them
    open_files: int  # the soft limit that the user set, before the launcher raised its own
    set_before: dict[str, str]  # see `Libraries`


@dataclass(frozen=True)
class ImportEarly:
    """Start on some libraries before the whole list is known. It has no answer."""

    libraries: Libraries


@dataclass(frozen=True)
class Preload:
    """Import the libraries, and get ready to fork. With None nothing is imported, and ranks start cold."""

    libraries: Libraries | None


@dataclass(frozen=True)
class Preloaded:
    unsafe: dict[str, str]  # module -> why ranks must import it themselves; with any entry, the fork server is unusable
    failed: dict[str, str]  # module -> its error


@dataclass(frozen=True)
class DependsOn:
    """Ask whether the imports may have read a variable."""

    name: str


@dataclass(frozen=True)
class Dependence:
    was_read: bool


@dataclass(frozen=True)
class Fork:
    """Ask for a supervisor. The descriptor of its end of a channel follows this message."""


@dataclass(frozen=True)
class Forked:
    pid_or_error: int | OSError


@dataclass(frozen=True)
class KillOrphans:
    """Kill the processes that a dead supervisor has left behind."""

    supervisor: int


@dataclass(frozen=True)
class OrphansKilled:
    pass


ToForkServer = Configure | ImportEarly | Preload | DependsOn | Fork | KillOrphans
FromForkServer = Preloaded | Dependence | Forked | OrphansKilled
