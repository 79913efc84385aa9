"""A script that has not read its rank, its world size or its job's variables cannot have computed a value from them."""

import contextlib
from collections.abc import Collection

from ddp_launcher.compat.environ_watch import watching_environ
from ddp_launcher.compat.import_hook import modules_being_imported
from ddp_launcher.program.libraries import is_known
from ddp_launcher.settings import variables


class VariableReads(contextlib.ExitStack):
    """Until it is closed, it notes which of the variables that this rank has from the launcher are read."""

    def __init__(self, env_set: Collection[str]) -> None:
        super().__init__()
        self.names: set[str] = set()
        self._watched = {*variables.PER_RANK, *variables.ALIASES, *env_set}
        self.enter_context(watching_environ(lambda *_: None, self._note, on_walk=lambda: self._note(*self._watched)))

    @property
    def include_rank(self) -> bool:
        return any(variables.ALIASES.get(name, name).endswith("RANK") for name in self.names)

    def _note(self, *names: str) -> None:
        # A warm rank does not import the known libraries, and a cold one must come to the same answer.
        if (watched := self._watched.intersection(names)) and not any(map(is_known, modules_being_imported()[:1])):
            self.names |= watched
