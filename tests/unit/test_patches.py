"""Only compat/ replaces what belongs to another library."""

import ast
import textwrap

import pytest

from harness import ROOT

SOURCES = [path for package in ("ddp_launcher", "hydra_plugins") for path in ROOT.glob(f"{package}/**/*.py")]
# Python documents these as a program's own to set.
SETTABLE = {"sys.argv", "sys.last_type", "sys.last_value", "sys.last_traceback", "threading.excepthook"}
PATCHING_TOOLS = {"ddp_launcher.compat.patching", "unittest.mock", "mock"}


def imports(tree):
    """Each imported name, with the full name of what it stands for."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((each.asname or each.name.partition(".")[0], prefix + each.name) for each in node.names)


def root_of(node):
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return getattr(node, "id", None)


def foreign_names(tree):
    """What is imported from other packages, parameters that are modules, and plain aliases of either."""
    names = {name for name, full in imports(tree) if not full.startswith(("ddp_launcher", "hydra_plugins"))}
    for node in ast.walk(tree):
        if isinstance(node, ast.arg) and getattr(node.annotation, "id", None) == "ModuleType":
            names.add(node.arg)
        elif isinstance(node, ast.Assign | ast.NamedExpr) and root_of(node.value) in names:
            looks_up = ast.unparse(node.value).startswith(("sys.modules", "importlib.import_module"))
            if looks_up or isinstance(node.value, ast.Name | ast.Attribute):
                names |= {each.id for each in getattr(node, "targets", None) or [node.target] if hasattr(each, "id")}
    return names


def own_attributes(trees):
    """What our classes declare, or set on `self`."""
    nodes = [node for tree in trees for node in ast.walk(tree)]
    fields = [line for node in nodes if isinstance(node, ast.ClassDef) for line in node.body]
    on_self = [node for node in nodes if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self"]
    declared = {line.target.id for line in fields if isinstance(line, ast.AnnAssign)}
    return declared | {node.attr for node in on_self if isinstance(node.ctx, ast.Store)}


def find_patches(tree, ours):
    foreign = foreign_names(tree)
    functions = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    yield from (full for _, full in imports(tree) if PATCHING_TOOLS & {full, full.rpartition(".")[0]})
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()) if root_of(node) in foreign:
                yield ast.unparse(node)
            case ast.Call(ast.Name("setattr" | "delattr"), [owner, *_]) if root_of(owner) in foreign:
                yield ast.unparse(node)
            case ast.Subscript(ast.Call(ast.Name("vars"), [owner]), ctx=ast.Store()) if root_of(owner) in foreign:
                yield ast.unparse(node)
            # Whoever owns the object: a function goes into an attribute that none of our classes has.
            case ast.Assign([ast.Attribute(attr=name) as target], value) if name not in ours:
                if isinstance(value, ast.Lambda) or getattr(value, "id", None) in functions:
                    yield ast.unparse(target)


def test_only_compat_patches_other_libraries():
    trees = {path: ast.parse(path.read_text()) for path in SOURCES}
    ours = own_attributes(trees.values())
    found = {path: set(find_patches(tree, ours)) - SETTABLE for path, tree in trees.items()}
    assert {path: patches for path, patches in found.items() if patches and "compat" not in path.parts[-3:]} == {}
    assert "BaseProcess.start" in found[ROOT / "ddp_launcher/compat/child_processes.py"]


@pytest.mark.parametrize(
    "code",
    [
        "import runpy; runpy.run_path = print",
        "from multiprocessing.process import BaseProcess as Base; Base.start = print",
        "import os; os.environ.__class__ = os.environb.__class__ = dict",
        "import os; setattr(os, 'getpid', print)",
        "import os; vars(os)['getpid'] = print",
        "import os; del os.fork",
        "import random; kind = random.Random; kind.seed = print",
        "import sys; sys.modules['torch'].save = print",
        "import sys\nif torch := sys.modules.get('torch'): torch.save = print",
        "def patch(spawn: ModuleType): spawn.get_preparation_data = print",
        "def hook(loader):\n  def execute(): pass\n  loader.exec_module = execute",
        "from ddp_launcher.compat.patching import replaced",
        "from unittest import mock",
    ],
)
def test_each_kind_of_patch_is_found(code):
    assert list(find_patches(ast.parse(code), ours=set()))


def test_setting_ones_own_objects_is_no_patch():
    code = """
        import threading
        from ddp_launcher.program import script
        script.is_loading = True
        timer = threading.Timer(1, print)
        timer.daemon = True
        listener.on_look = lambda look: None
    """
    assert not list(find_patches(ast.parse(textwrap.dedent(code)), ours={"on_look"}))
