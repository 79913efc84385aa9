"""Capturing the user's program, so that a rank can load it again."""

import ast
import contextlib
import dataclasses
import dis
import inspect
import logging
import marshal
import os
import resource
import sys
import traceback
from types import CodeType, FrameType
from typing import Any, TypeGuard, TypeVar

import psutil
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, TaskFunction

from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.errors import LauncherError
from ddp_launcher.program import own_code, pickling, process_state
from ddp_launcher.program.sources import assigned_variables, capture_sources, imported_files, read_source
from ddp_launcher.protocol.program import Libraries, Program, Script

log = logging.getLogger(__name__)

Key = TypeVar("Key")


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
        process_state={} if is_whole else process_state.capture(script, task),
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
    if is_first_launcher and (guards or any(_does_more_than_call(line) for line in rest[:1] if _is_guard(line))):
        log.info(
            f'{os.path.basename(path)}: code under `if __name__ == "__main__"` runs in the launcher only. '
            "All ranks get its seeds and torch's settings. For anything else, set hydra.launcher.run_in_ranks=script."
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
        guard_code=marshal.dumps(guard_code),
    )


def environment_at_start() -> dict[str, str]:
    """The variables as they were before the script's first line, or as they are now if that record is lost."""
    try:
        recorded = psutil.Process().environ()
    except psutil.AccessDenied:  # a process that has changed its user may not read its own record
        recorded = {}
    # The kernel shows the memory that the process started with, and `setproctitle` writes its title over that.
    return recorded if recorded.keys() & os.environ.keys() else dict(os.environ)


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


def _does_more_than_call(guard: ast.If) -> bool:
    # pip's console scripts tidy sys.argv[0] first.
    lines = [line for line in guard.body if not ast.unparse(line).startswith(("sys.argv[0] =", "if sys.argv[0]"))]
    return len(lines) > 1 or not all(isinstance(line, ast.Expr | ast.Raise) for line in lines)


class _AsImported(ast.NodeTransformer):
    """Makes a guard's condition come out as it does in an imported module."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.copy_location(ast.Constant("__mp_main__"), node) if node.id == "__name__" else node


def _compile(statements: list[ast.stmt], path: str) -> CodeType:
    return compile(ast.Module(statements, type_ignores=[]), path, "exec", dont_inherit=True)
