"""The user's program as plain data, which every node and rank gets."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Script:
    """The part of `__main__` that ranks run."""

    path: str
    module: str | None  # the module's name, if it was started with `python -m`
    source: bytes
    code: bytes  # marshalled
    launcher_only: frozenset[str]  # global names that only the rest of the script binds, such as its guard
    argv: list[str]  # this and `cwd` are as before the script's first line
    cwd: str
    is_whole: bool = False  # with run_in_ranks=script
    added_paths: tuple[str, ...] = ()  # what the script added to sys.path in the launcher, and will add again
    overrides: tuple[str, ...] = ()  # what the script passed to Hydra in the launcher


@dataclass(frozen=True)
class Libraries:
    """What a fork server imports ahead of the ranks."""

    modules: list[str]
    late: list[str]  # those that a cold rank would import only during the task
    excluded: frozenset[str]  # those that only a rank may import
    requested: frozenset[str]  # named in `preload`
    # Variables that a whole script sets before it imports the first preloaded library, and after the last.
    set_before: dict[str, str] = field(default_factory=dict)
    set_after: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Program:
    """The user's program, captured once, as plain data."""

    argv: list[str]
    path: list[str]
    cwd: str
    script: Script | None
    task: bytes | None  # None: a whole script brings its own
    sources: dict[str, bytes]  # the user's modules by file name, compressed
    torch_state: dict[str, str]  # seeds and settings that the launcher's process has
    context: bytes  # this, `singletons` and `resolvers` are Hydra's state, pickled
    singletons: bytes
    resolvers: dict[str, bytes]
    libraries: Libraries
    open_files: int  # the soft limit on open files that the user set
