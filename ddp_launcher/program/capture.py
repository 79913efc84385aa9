"""Capturing the user's program, so that a rank can load it again."""

import ast
import contextlib
import dataclasses
import dis
import inspect
import logging
import marshal
import os
import re
import resource
import sys
import traceback
from types import CodeType, FrameType
from typing import Any, TypeGuard, TypeVar

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, TaskFunction

from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.compat.process_settings import environment_at_start as environment_at_start
from ddp_launcher.errors import LauncherError
from ddp_launcher.program import own_code, pickling, process_state
from ddp_launcher.program.sources import assigned_variables, capture_sources, imported_files, read_source
from ddp_launcher.protocol.program import Libraries, Program, Script

log = logging.getLogger(__name__)

Key = TypeVar("Key")

_PLAIN_CALL = re.compile(r"(\w+ = )?[\w.]+\(\)|(sys\.exit|exit|raise SystemExit)\([\w.]+\(\)\)")


def capture_program(context: HydraContext, task: TaskFunction, script: Script | None, libraries: Libraries) -> Program:
    is_whole = bool(script and script.is_whole)
    try:
        pickled_task = None if is_whole else pickling.dumps(task, script)
    except Exception as error:
        raise LauncherError(
            f"The task cannot be sent to its ranks: {error}. Define it at the top level of a module."
        ) from None
    no_loader: Any = None  # `run_job` does not use it, and it holds the whole ConfigStore
    context = dataclasses.replace(context, config_loader=no_loader)
    try:
        pickled_context = pickling.dumps(context, script)
    except Exception as error:
        log.warning(f"Each job gets new callback objects, since the sweep's cannot be pickled: {error}")
        kind: Any = type(context.callbacks)
        pickled_context = pickling.dumps(dataclasses.replace(context, callbacks=kind), script)
    singletons = {kind: item for kind, item in hydra_state.singletons().items() if kind not in (Plugins, HydraConfig)}
    if is_whole:  # each rank's run of the script creates the app's own singletons again
        singletons = {kind: item for kind, item in singletons.items() if kind.__module__.startswith("hydra.")}
    sources = capture_sources()
    # Not all files: a project's tests and other scripts would keep every job from preloading torch's compiler.
    set_later = assigned_variables(sources, imported_files()).difference(os.environ)
    return Program(
        argv=list(sys.argv),
        path=own_code.import_path(),
        cwd=os.getcwd(),
        script=script,
        task=pickled_task,
        sources=sources,
        process_state={} if script and (is_whole or script.calls_task_directly) else process_state.capture(),
        context=pickled_context,
        # Together, since Hydra's config loader holds the ConfigStore too.
        singletons=pickling.dumps({kind: singletons[kind] for kind in _pickle_each(singletons, script)}, script),
        resolvers=_pickle_each(hydra_state.resolvers(), script),
        libraries=dataclasses.replace(libraries, set_later=set_later),
        open_files=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    )


def _pickle_each(items: dict[Key, Any], script: Script | None) -> dict[Key, bytes]:
    pickled = {}
    for key, item in items.items():
        # Skip what cannot be pickled. A rank still has it if the script's top level creates it.
        with contextlib.suppress(Exception):
            pickled[key] = pickling.dumps(item, script)
    return pickled


def whole_script(path: str, module: str | None, argv: list[str], cwd: str) -> Script:
    source = read_source(path)
    code = marshal.dumps(compile(source, path, "exec", dont_inherit=True))
    return Script(path, module, source, code, frozenset(), argv, cwd, is_whole=True)


def capture_script(is_first_launcher: bool, *, is_whole: bool) -> Script | None:
    """Ranks run the statements above the one that started the sweep, which is usually the `__main__` guard.

    In a plain run, those statements have run when the task starts. With `is_whole`, ranks run all of the script.
    """
    frame = _main_frame()
    if frame is None:
        return None
    path = frame.f_globals["__file__"]
    try:
        source = read_source(path)
        body = ast.parse(source, path).body
    except (OSError, SyntaxError, ValueError):
        return None
    spec = frame.f_globals.get("__spec__")
    module, argv = spec.name if spec else None, _original_argv(path, spec is not None)
    # Python made `__file__` absolute when it started, so it shows the working directory before any `os.chdir`.
    cwd = path.removesuffix(argv[0]) if path.endswith(os.sep + argv[0]) else os.getcwd()
    if is_whole:
        return whole_script(path, module, argv, cwd)
    shared = [statement for statement in body if (statement.end_lineno or 0) < frame.f_lineno]
    rest = body[len(shared) :]
    guards = [statement for statement in shared if _is_guard(statement)]
    calls_task_directly = not guards and any(_only_calls_task(statement, frame) for statement in rest[:1])
    if is_first_launcher and not calls_task_directly and (guards or any(map(_is_guard, rest[:1]))):
        log.info(
            f'{os.path.basename(path)}: code under `if __name__ == "__main__"` runs in the launcher only. '
            "All ranks get the same seeds and torch settings from it. For a seed that depends on the rank, or anything "
            "else, set hydra.launcher.run_in_ranks=script."
        )
    for guard in guards:
        guard.test = _AsImported().visit(guard.test)
    guard_code = _compile([*(line for guard in guards for line in guard.body), *rest], path)
    stores = (step for step in dis.get_instructions(guard_code) if step.opname in ("STORE_NAME", "STORE_GLOBAL"))
    return Script(
        argv=argv,
        cwd=cwd,
        path=path,
        module=module,
        source=source,
        code=marshal.dumps(_compile(shared, path)),
        launcher_only=frozenset(step.argval for step in stores),
        calls_task_directly=calls_task_directly,
    )


def _original_argv(path: str, is_module: bool) -> list[str]:
    """The script's top level may have taken its own options out of sys.argv, and must find them again."""
    for index, word in enumerate(sys.orig_argv[1:], 1):
        if is_module and word.startswith("-m"):
            return [path, *sys.orig_argv[index + 1 + (word == "-m") :]]
        if not is_module and os.path.basename(word) == os.path.basename(path):
            return sys.orig_argv[index:]
    return list(sys.argv)


def _main_frame() -> FrameType | None:
    namespace = vars(sys.modules["__main__"])
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals is namespace and frame.f_code.co_name == "<module>" and "__file__" in namespace:
            return frame
    return None


def _is_guard(statement: ast.stmt) -> TypeGuard[ast.If]:
    test = ast.unparse(statement.test) if isinstance(statement, ast.If) else ""
    return "__name__" in test and "'__main__'" in test


def _only_calls_task(statement: ast.stmt, main_frame: FrameType) -> bool:
    """Whether the statement that `main_frame` is in has gone straight into `@hydra.main`, with no wrapper around it."""
    lines = statement.body if _is_guard(statement) else [statement]
    begun = [ast.unparse(line) for line in lines if line.lineno <= main_frame.f_lineno]
    # pip's console scripts tidy sys.argv[0] first.
    code = "\n".join(line for line in begun if not line.startswith(("sys.argv[0] =", "if sys.argv[0]")))
    called = next(frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_back is main_frame)
    return bool(_PLAIN_CALL.fullmatch(code)) and called.f_globals.get("__name__") == "hydra.main"


class _AsImported(ast.NodeTransformer):
    """Makes a guard's condition come out as it does in an imported module."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.copy_location(ast.Constant("__mp_main__"), node) if node.id == "__name__" else node


def _compile(statements: list[ast.stmt], path: str) -> CodeType:
    return compile(ast.Module(statements, type_ignores=[]), path, "exec", dont_inherit=True)
