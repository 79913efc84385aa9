"""`hydra-ddp run [torchrun's options] SCRIPT [overrides]`"""

import argparse
import importlib.util
import os
import pkgutil
import re
import shutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec

from ddp_launcher.cli import short_names
from ddp_launcher.errors import LauncherError
from ddp_launcher.program.capture import whole_script
from ddp_launcher.program.configs import as_override_value
from ddp_launcher.protocol.program import Script
from ddp_launcher.search.overrides import as_text
from ddp_launcher.settings import parsers, schema
from ddp_launcher.whole_script.launcher_pass import LauncherPass

# torchrun's options that become the `hydra.launcher` setting of the same name, with their help texts.
_OPTIONS = {
    "nproc_per_node": "ranks of a job on each node: a number, gpu, cpu or auto",
    "nnodes": "nodes in the sweep: N or MIN:MAX",
    "node_rank": "this node's number, with the static rendezvous backend",
    "master_addr": "the host of node 0",
    "master_port": "the port of job 0, and where launchers meet",
    "local_addr": "the address at which other nodes reach this one",
    "rdzv_backend": "static, c10d, etcd or etcd-v2",
    "rdzv_endpoint": "HOST[:PORT] where launchers meet",
    "rdzv_id": "keeps sweeps that share an endpoint apart",
    "rdzv_conf": "timeouts and etcd options: name=value,name=value",
    "max_restarts": "further attempts after a failure",
}
_LOGS = "each job's console folder holds all that its ranks print"
# torchrun's options that change nothing in a rank, with the reason why they are not needed.
_IGNORED = {
    **dict.fromkeys(("log_dir", "redirects", "tee", "logs_specs", "event_log_handler"), _LOGS),
    **dict.fromkeys(("duplicate_stdout_filters", "duplicate_stderr_filters"), _LOGS),
    "monitor_interval": "a rank's end is seen at once",
    "start_method": "see hydra.launcher.start_method",
    "shutdown_timeout": "see hydra.launcher.grace_s",
    "signals_to_handle": "SIGINT, SIGTERM and SIGHUP stop the sweep, and SIGUSR1 and SIGUSR2 reach the ranks",
}
# torchrun's options that we refuse, since they would change what a rank sees. True if the option takes a value.
_REFUSED = {"role": True, "numa_binding": True, "no_python": False, "run_path": False, "virtual_local_rank": False}
_SHORT = {"redirects": ["-r"], "tee": ["-t"]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Further settings are overrides. To list them: hydra-ddp run SCRIPT --cfg hydra -p hydra.launcher"
    for name, text in _OPTIONS.items():
        parser.add_argument(*_spellings(name), metavar="VALUE", help=text)
    _add_output(parser)
    parser.add_argument("--dry-run", action="store_true", help="list what would run, stay or be moved")
    parser.add_argument("--standalone", action="store_true", help="work alone, whatever the scheduler says")
    parser.add_argument(*_spellings("local_ranks_filter"), metavar="0,1", help="show only these local ranks' output")
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT is a module, as for python -m")
    for name in (*_IGNORED, *_REFUSED):
        action = "store" if _REFUSED.get(name, True) else "store_true"
        parser.add_argument(
            *_spellings(name), *_SHORT.get(name, ()), action=action, default=None, help=argparse.SUPPRESS
        )
    parser.add_argument("script", metavar="SCRIPT", help="a script that calls a @hydra.main function")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="...", help="its arguments and Hydra's overrides")


def _add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="DIR", help="the sweep's folder (hydra.sweep.dir)")


def execute(arguments: argparse.Namespace, more_options: Sequence[str] = ()) -> None:
    """`more_options` are those of a command that builds on this one."""
    for name in _REFUSED:
        if getattr(arguments, name) is not None:
            raise LauncherError(f"hydra-ddp run lacks torchrun's option {_spellings(name)[0]}. Leave it out.")
    for name, reason in _IGNORED.items():
        if getattr(arguments, name) is not None:
            print(f"Ignoring torchrun's option {_spellings(name)[0]}: {reason}.", file=sys.stderr)
    overrides = [override for _, override in meanings(arguments)]
    if arguments.output is not None:
        if not arguments.output.strip():
            raise LauncherError("-o needs a folder, such as -o runs/lr.")
        folder = f"hydra.sweep.dir={as_text(os.path.expanduser(arguments.output))}"
        short_names.refuse_contradiction(f"-o {arguments.output}", folder, arguments.words)
        short_names.spell_out(arguments, [folder], _add_output)
    _check_nested_sweeps(arguments.words)
    try:
        LauncherPass(_find_script(arguments.script, arguments.module, arguments.words), overrides).run()
    except SystemExit as leaving:
        ours = {"-o", *more_options, *(each for name in (*_OPTIONS, "dry_run") for each in _spellings(name))}
        late = [word for word in arguments.words if word.partition("=")[0] in ours]
        if late and leaving.code == 2:  # the script's own parser, or Hydra's, has refused its arguments
            print(f"Put {late[0]} before {arguments.script}: words after it go to the script.", file=sys.stderr)
        raise


def _check_nested_sweeps(words: list[str]) -> None:
    """Hydra's own error for `final_params={seed:range(5)}` names neither the override nor the cause."""
    for word in words:
        if found := re.fullmatch(r"[\w+.]*final_params=\{[^'\"]*?: *((?:range|choice)\([^()]*\)).*", word):
            raise LauncherError(f'{word} needs quotes around its sweep: "{word.replace(found[1], repr(found[1]))}"')


def _spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"]))


def meanings(arguments: argparse.Namespace) -> list[tuple[str, str]]:
    """Each of torchrun's options as it was typed, with the override that it stands for."""
    overrides = [("--standalone", "hydra.launcher.standalone=true")] * arguments.standalone
    overrides += [("--dry-run", "hydra.launcher.dry_run=true")] * arguments.dry_run
    for name in _OPTIONS:
        if text := getattr(arguments, name):  # as in torchrun, an empty value counts as not given
            schema.parser_of(name).check(_spellings(name)[0], text)
            value = text if text.isascii() and text.isalnum() else as_override_value(text)
            overrides.append((f"{_spellings(name)[0]} {text}", f"hydra.launcher.{name}={value}"))
    if text := arguments.local_ranks_filter:
        ranks = [parsers.whole(0).check("--local-ranks-filter", rank) for rank in text.split(",")]
        overrides.append((f"--local-ranks-filter {text}", f"hydra.launcher.console_ranks={{local:{ranks}}}"))
    return overrides


def _find_script(name: str, is_module: bool, words: list[str]) -> Script:
    """Also sets sys.path as Python would for it."""
    folder = os.getcwd() if is_module else os.path.dirname(os.path.realpath(name))
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder
    if not is_module:
        if not os.path.isfile(name):
            on_path = f" For the command on PATH, give its path: {path}" if (path := shutil.which(name)) else ""
            raise LauncherError(f"{name} is no file. Name the script after the options, or a module after -m.{on_path}")
        return whole_script(os.path.abspath(name), None, [name, *words], os.getcwd())
    if name.endswith(".py"):
        raise LauncherError(f"-m {name}: here -m names a module, as for torchrun. A sweep needs no -m: leave it out.")
    # Look up the name part by part. `find_spec` would import the parent packages, which may expect a rank's variables.
    first, *rest = name.split(".")
    spec = importlib.util.find_spec(first) if first else None
    for part in rest:
        spec = _find_within(spec, part)
    if spec and spec.submodule_search_locations is not None:
        name, spec = f"{name}.__main__", _find_within(spec, "__main__")
    if spec is None or spec.origin is None:
        raise LauncherError(f"-m {name}: there is no such module.")
    return whole_script(spec.origin, name, [spec.origin, *words], os.getcwd())


def _find_within(package: ModuleSpec | None, name: str) -> ModuleSpec | None:
    folders = list(package.submodule_search_locations or ()) if package else []
    return next(filter(None, (finder.find_spec(name) for finder in map(pkgutil.get_importer, folders) if finder)), None)
