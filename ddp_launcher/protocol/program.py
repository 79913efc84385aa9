"""The user's program as plain data, which every node and rank gets."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Script:
    """The part of `__main__` that ranks run."""

    path: str
    module: str | None  # the module's name, if it was started with `python -m`
    source: bytes
    code: bytes  # marshalled
    launcher_only: frozenset[str]  # global names that are bound by lines that ranks do not run, as under the guard
    argv: list[str]  # this and `cwd` are as before the script's first line
    cwd: str
    is_whole: bool = False  # with run_in_ranks=script
    added_paths: tuple[str, ...] = ()  # what the script added to sys.path in the launcher, and will add again
    overrides: tuple[str, ...] = ()  # what the script passed to Hydra in the launcher
    calls_task_directly: bool = False  # if so, the launcher has run no line of the script that ranks do not run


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
    set_later: frozenset[str] = frozenset()  # variables that the launcher lacks, and the task's code may set


@dataclass(frozen=True)
class Sources:
    """The user's modules as they were when the sweep began."""

    files: dict[str, bytes]  # by path, compressed
    captured_at: float


@dataclass(frozen=True)
class Program:
    """The user's program, captured once, as plain data."""

    argv: list[str]
    path: list[str]
    cwd: str
    script: Script | None
    task: bytes | None  # None: a whole script brings its own
    sources: Sources
    process_state: dict[str, object]  # seeds and settings; see program/process_state.py
    context: bytes  # this, `singletons` and `resolvers` are Hydra's state, pickled
    singletons: bytes
    resolvers: dict[str, bytes]
    libraries: Libraries
    open_files: int  # the soft limit on open files that the user set
