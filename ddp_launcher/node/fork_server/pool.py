"""Finding a fork server whose ranks behave as new interpreters would."""

import contextlib
import logging
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from ddp_launcher.errors import LauncherError
from ddp_launcher.node import environment as environments
from ddp_launcher.node.fork_server.client import ForkServer, ProcessSetup
from ddp_launcher.node.fork_server.head_start import HeadStart
from ddp_launcher.protocol.fork_server import Configure
from ddp_launcher.protocol.program import Libraries, Program
from ddp_launcher.settings.variables import is_read_early
from ddp_launcher.system import process
from ddp_launcher.system.extras import Extra, ExtraOff
from ddp_launcher.system.threads import start_thread

log = logging.getLogger(__name__)

_MOST_KEPT = 4
_JOBS_FOR_A_FORK_SERVER = 3  # so many jobs must share their variables; for fewer, starting each cold costs less
_MOST_STARTS = 5  # of one fork server: it starts again whenever it finds a module that is unsafe to preload


class Cancelled(Exception):
    """The attempt was stopped while it waited to start."""


@dataclass(eq=False)
class _Entry:
    """The fork server for one environment. Its process is replaced when an import proves unsafe."""

    environment: dict[str, str]
    warm: bool
    fork_server: ForkServer | None = None
    loaded: threading.Event = field(default_factory=threading.Event)
    problem: str | None = None
    users: int = 0

    @property
    def is_dead(self) -> bool:
        return self.loaded.is_set() and not self.problem and not (self.fork_server and self.fork_server.is_alive)


class ForkServerPool:
    def __init__(
        self, program: Program, inherited: Mapping[str, str], start_method: str, head_start: HeadStart | None = None
    ) -> None:
        self._program = program
        self._head_start = head_start
        self._libraries = program.libraries
        self._inherited = inherited
        self._entries: list[_Entry] = []  # the least recently used first
        self._lock = threading.RLock()
        self._read_at_import: set[str] = set()  # variables that imports read and in which jobs have differed
        self._cold_starts: Counter[tuple[str | None, ...]] = Counter()  # by the values of those variables
        self._logged: set[str] = set()
        self._closed = False
        self._warm = start_method == "warm" and process.IS_LINUX
        if start_method == "warm" and not self._warm:
            log.info(ExtraOff(Extra.WARM_START, f"a fork is not safe on {sys.platform}."))

    def start_early(self, environment: dict[str, str]) -> None:
        with self._lock:
            if self._warm and not self._entries:
                with contextlib.suppress(OSError):  # the first job tries again, and reports it
                    self._add(environment, warm=True)

    @contextlib.contextmanager
    def lend(self, environment: dict[str, str], is_cancelled: Callable[[], bool]) -> Iterator[ForkServer]:
        # A cold fork server imports nothing, and its ranks exec with their own environment.
        choices = [(environment, True)] * self._warm + [(dict(self._inherited), False)]
        for wanted, warm in choices:
            if (entry := self._find(wanted, warm, is_cancelled)) is None:
                continue
            try:
                if entry.fork_server and not entry.problem:
                    yield entry.fork_server
                    return
            finally:
                self._give_back(entry)
            if warm:
                self._log_once(str(ExtraOff(Extra.WARM_START, f"the fork server {entry.problem}")))
        raise LauncherError(f"the process that starts ranks {entry and entry.problem}")

    def resume_stopped(self) -> None:
        for entry in list(self._entries):  # without the lock: its holder may be waiting for a stopped fork server
            if entry.fork_server:
                entry.fork_server.resume_if_stopped()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            entries, self._entries = self._entries, []
        for entry in entries:
            if entry.fork_server:
                entry.fork_server.close()

    def _find(self, environment: dict[str, str], warm: bool, is_cancelled: Callable[[], bool]) -> _Entry | None:
        while entry := self._best_candidate(environment, warm):
            while not entry.loaded.wait(0.05):
                if is_cancelled():
                    self._give_back(entry)
                    raise Cancelled
            # Which variables its imports read is known only now.
            if not _conflict(entry, environment):
                return entry
            self._give_back(entry)
        return None

    def _best_candidate(self, environment: dict[str, str], warm: bool) -> _Entry | None:
        with self._lock:
            if self._closed:
                raise Cancelled
            for dead in [entry for entry in self._entries if entry.is_dead]:
                log.warning("A fork server has died; starting another.")
                self._drop(dead)
            conflicts = {entry: _conflict(entry, environment) for entry in self._entries if entry.warm == warm}
            # A fork server that is still importing will read the same variables as the others did.
            known = self._read_at_import = self._read_at_import.union(filter(None, conflicts.values()))
            usable = [
                each for each, name in conflicts.items() if not name and not known & _differences(each, environment)
            ]
            if warm and known and not usable and not self._is_worth_a_fork_server(environment):
                return None
            entry = usable[-1] if usable else self._add(environment, warm=warm)
            entry.users += 1
            self._entries.remove(entry)
            self._entries.append(entry)
            return entry

    def _is_worth_a_fork_server(self, environment: dict[str, str]) -> bool:
        names = sorted(self._read_at_import)
        self._log_once(
            f"{names[0]} differs between jobs and is read at import, so ranks start cold until a value repeats."
        )
        values = tuple(environment.get(name) for name in names)
        self._cold_starts[values] += 1
        if self._cold_starts[values] < _JOBS_FOR_A_FORK_SERVER:
            return False
        del self._cold_starts[values]
        return True

    def _give_back(self, entry: _Entry) -> None:
        with self._lock:
            entry.users -= 1
            for old in [each for each in self._entries if each.warm][:-_MOST_KEPT]:
                if not old.users and old.loaded.is_set():
                    self._drop(old)

    def _drop(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        if entry.fork_server:
            entry.fork_server.close()

    def _add(self, environment: dict[str, str], *, warm: bool) -> _Entry:
        entry = _Entry(environment, warm)
        self._spawn(entry)  # before the entry is listed: if this raises, other jobs must not wait for the entry
        self._entries.append(entry)
        start_thread(self._load, entry)
        return entry

    def _libraries_for(self, entry: _Entry) -> Libraries | None:
        return self._libraries if entry.warm else None

    def _spawn(self, entry: _Entry) -> None:
        path = environments.module_path(self._program.path, self._inherited, entry.environment)
        per_rank = environments.per_rank_names(self._inherited)
        configure = Configure(per_rank, self._program.open_files, self._libraries.set_before)
        setup = ProcessSetup(entry.environment, path, self._program.cwd, configure)
        started_early = self._head_start.take(setup, self._libraries_for(entry)) if self._head_start else None
        entry.fork_server = started_early or ForkServer(setup)

    def _load(self, entry: _Entry) -> None:
        try:
            entry.problem = self._preload(entry)
        except OSError as error:
            entry.problem = f"could not start: {error}"
        finally:
            entry.loaded.set()

    def _preload(self, entry: _Entry) -> str | None:
        deaths = 0
        for starts_left in reversed(range(_MOST_STARTS)):
            assert entry.fork_server
            report = entry.fork_server.preload(self._libraries_for(entry))
            if isinstance(report, str):
                deaths += 1
                if deaths == 2:  # one death may be the out-of-memory killer's doing; two point to the imports
                    return report
            elif not report.unsafe:
                for name in self._libraries.requested & report.failed.keys():
                    self._log_once(f"hydra.launcher.preload: {name} could not be imported: {report.failed[name]}")
                return None
            else:
                # An aborted import leaves half-initialised modules behind, so start a new process.
                entry.fork_server.close()
                self._leave_to_ranks(report.unsafe)
            with self._lock:
                if self._closed or not starts_left:
                    break
                self._spawn(entry)
        return "found no set of libraries that is safe to fork."

    def _leave_to_ranks(self, unsafe: dict[str, str]) -> None:
        with self._lock:
            self._libraries = replace(self._libraries, excluded=self._libraries.excluded.union(unsafe))
        first_by_package = {name.partition(".")[0]: name for name in sorted(unsafe, key=len, reverse=True)}
        for name in first_by_package.values():
            self._log_once(f"Each rank imports {name} itself, since it {unsafe[name]}.")

    def _log_once(self, text: str) -> None:
        if text not in self._logged:
            self._logged.add(text)
            log.info(text)


def _differences(entry: _Entry, environment: Mapping[str, str]) -> set[str]:
    return {name for name, _ in entry.environment.items() ^ environment.items()}


def _conflict(entry: _Entry, environment: Mapping[str, str]) -> str | None:
    """A variable that differs from the entry's and that its imports read, as far as is known yet."""
    for name in sorted(_differences(entry, environment)):
        if is_read_early(name):
            return name
        if entry.loaded.is_set() and not entry.problem and entry.fork_server and entry.fork_server.depends_on(name):
            return name
    return None
