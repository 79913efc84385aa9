"""The manual and the layout say what the code does."""

import ast
import dataclasses
import functools
import graphlib
import re

import pytest

from ddp_launcher.backends.peers.members import describe_self, form_nodes
from ddp_launcher.backends.peers.plan import Plan, make_plan
from ddp_launcher.coordinator.placement import Demand
from ddp_launcher.node import ports
from ddp_launcher.settings.backends import RaySettings, SlurmSettings
from ddp_launcher.settings.schema import JobSettings, SweepSettings, read_settings
from ddp_launcher.store.record import JobRecord
from harness import ROOT
from hydra_plugins.hydra_ddp_launcher.config import DDPLauncherConf, DDPRayLauncherConf, DDPSlurmLauncherConf
from matrix.environments import ENVIRONMENTS


def table(page, heading):
    section = (ROOT / page).read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    rows = [line for line in section.splitlines() if line.startswith("| `")]
    return [[cell.strip().replace("`", "") for cell in row.strip("|").split("|")] for row in rows]


def test_the_settings_table_equals_the_config_class():
    rows = table("docs/settings.md", "Settings")
    config = dataclasses.asdict(DDPLauncherConf())
    assert sorted(["_target_", *(row[0] for row in rows)]) == sorted(config)
    # These stay unset in the checked settings, since a scheduler may fill them. So ask the code that uses them.
    pair = make_plan(SweepSettings(nnodes=(2, 2)), {})
    (alone,) = form_nodes([describe_self(Plan(), SweepSettings(devices=()), {})]).values()
    filled_later = {
        "nproc_per_node": Demand(JobSettings().nproc_per_node).ranks_on(alone.info),
        "master_port": ports.DEFAULT_BASE,
        "nnodes": make_plan(SweepSettings(), {}).most,
        "node_rank": pair.rank,
        "master_addr": pair.host,
    }
    for name, default, per, pet, _ in rows:
        kind = {"job": JobSettings, "sweep": SweepSettings}[per]
        (field,) = (field for field in dataclasses.fields(kind) if field.name == name)
        assert field.metadata["pet"] == (pet == "yes")
        assert config[name] is None or not pet
        assert read_settings(kind, config, {}) == kind()
        if name in filled_later:
            assert default == str(filled_later[name])
        else:
            assert read_settings(kind, {name: None if default == "none" else default}, {}) == kind()


@pytest.mark.parametrize(
    "page, config, kind", [("slurm", DDPSlurmLauncherConf, SlurmSettings), ("ray", DDPRayLauncherConf, RaySettings)]
)
def test_a_backends_own_settings_are_all_documented_and_checked(page, config, kind):
    documented = {name for row in table(f"docs/{page}.md", "Settings") for name in row[0].split(", ")}
    own = dataclasses.asdict(config()).keys() - dataclasses.asdict(DDPLauncherConf()).keys()
    assert documented == own == dataclasses.asdict(kind()).keys()
    assert read_settings(kind, {**dataclasses.asdict(config()), "name": None}, {}) == kind()


def test_the_table_of_versions_equals_the_matrix():
    rows = table("docs/environments.md", "Versions that have run")
    assert [row[:3] for row in rows] == [[each.torch, each.source, each.python] for each in ENVIRONMENTS]


def test_the_records_table_equals_the_record():
    documented = {name for row in table("docs/folder.md", "Records") for name in row[0].split(", ")}
    assert documented == JobRecord("0", 0, [], "", "").as_json().keys()


MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("ddp_launcher", "hydra_plugins")
    for path in ROOT.glob(f"{package}/**/*.py")
}


@functools.cache
def imports_of(module):
    """Our modules that this one imports anywhere: at its top, in a function or for type checking."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names |= {name if (name := f"{node.module}.{each.name}") in MODULES else node.module for each in node.names}
    # The package's public functions import what they need only when they are called, so anything may import it.
    return names & MODULES.keys() - {"ddp_launcher"}


def test_imports_point_one_way():
    places = [row[0].removesuffix(".py").replace("/", ".") + "." for row in table("docs/architecture.md", "Folders")]

    def level(module):
        """The row of the innermost place that holds it."""
        holding = [place for place in places if f"{module}.".startswith(place)]
        assert holding, f"{module} has no row in the table of folders"
        return places.index(max(holding, key=len))

    with_imports = [module for module in MODULES.keys() - {"ddp_launcher"} if imports_of(module)]
    assert not [(module, name) for module in with_imports for name in imports_of(module) if level(name) < level(module)]


def test_no_modules_import_each_other_in_a_circle():
    order = list(graphlib.TopologicalSorter({module: imports_of(module) for module in MODULES}).static_order())
    assert len(order) == len(MODULES)  # a circle raises CycleError, which names its modules


def test_only_compat_imports_private_modules_and_names():
    """ruff's SLF001 does the same for attributes. `_thread` is a documented module."""
    for module, path in MODULES.items():
        if not module.startswith("ddp_launcher.compat"):
            statements = re.findall(r"^ *(?:from \S+ )?import [^#\n]+", path.read_text(), re.MULTILINE)
            assert not [line for line in statements if re.search(r"[ .]_(?!thread)[a-zA-Z]", line)], module


def test_links_in_the_manual_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings], (
                    f"{page}: {anchor}"
                )
