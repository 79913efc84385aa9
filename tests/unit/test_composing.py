"""The short cuts in composing give what Hydra and OmegaConf give without them."""

import copy
import dataclasses
import enum
import inspect
import itertools
import re
import sys
import types
from pathlib import Path

import hydra
import pytest
from hydra._internal import config_loader_impl, defaults_list
from hydra.core.global_hydra import GlobalHydra
from hydra.core.singleton import Singleton
from hydra.types import RunMode
from hypothesis import example, given, settings
from hypothesis import strategies as st
from omegaconf import DictConfig, Node, OmegaConf

from ddp_launcher.compat.hydra import config_copy, hydra_state
from ddp_launcher.compat.hydra.config_copy import quick_copies
from ddp_launcher.compat.hydra.loader import SweepLoader

FILES = {
    "config": "{defaults: [{model: small}, {optional tuned: '${model}'}, extra, _self_], lr: 0.1, twice: '${lr}'}",
    "extra": "tags: [a, b]",
    "model/small": "{depth: 1, head: {width: 8}}",
    "model/large": "{defaults: [small], depth: 9}",
    "tuned/large": "warmup: 5",
    "experiment/long": "# @package _global_\n{defaults: [{override /model: large}], epochs: 99}",
    "experiment/picked": "# @package _global_\n{defaults: [{/model@other: '${pick:}'}]}",
    "experiment/computed": "# @package _global_\n{defaults: [{/model@model.head: small}], model: {head: '${head:}'}}",
    "experiment/merged": "# @package _global_\n{defaults: [computed, _self_], model: {head: {bias: true}}}",
}
OVERRIDES = [
    *("lr=1", "lr=2", "++lr=3", "~lr", "+seed=1", "+seed=2", "tags=[c]", "~tags", "+hydra.job.env_set.X=1"),
    *(
        "model=small",
        "model=large",
        "~model",
        "model.depth=3",
        "model={depth:4}",
        "model={depth:nan}",
        "+model@teacher=large",
    ),
    *("+experiment=long", "~extra", "model=none", "nothing=1", "lr=1,2"),
]


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass(frozen=True)
class Typed:
    colour: Colour = Colour.RED
    either: int | str = 1
    folder: Path | None = None
    sizes: dict[str, list[int]] = dataclasses.field(default_factory=lambda: {"a": [1]})
    pair: tuple[int, int] = (1, 2)


def anatomy(node, parent=None):
    """All that a node holds, and the ids of those parts that can be changed."""
    state = {name: value for name, value in vars(node).items() if name != "_flags_cache"}
    assert state.pop("_parent") is parent
    metadata = state["_metadata"]
    ids = {id(node), id(metadata), id(metadata.flags), id(metadata.resolver_cache)}
    ids |= set(map(id, metadata.resolver_cache.values()))
    content = {0: state["_content"]} if isinstance(state.get("_content"), Node) else state.get("_content")
    if isinstance(content, dict | list):
        state["_content"] = []
        for key, child in content.items() if isinstance(content, dict) else enumerate(content):
            child_state, child_ids = anatomy(child, node)
            state["_content"].append((key, child_state))
            ids |= child_ids
    return (type(node), type(metadata.resolver_cache), state), ids


leaves = st.sampled_from([None, True, 1, 0.5, "text", b"bytes", "???", "${other}", Path("a"), Colour.RED, Typed])
trees = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["a", "b", 3]), inner))


@given(trees, st.booleans(), st.booleans())
def test_a_quick_copy_equals_omegaconfs_and_shares_nothing(tree, readonly, whole):
    root = OmegaConf.create({"list": [tree]})
    OmegaConf.set_readonly(root.list, readonly)
    OmegaConf.get_cache(root)["now"][("%Y",)] = "2026"
    config, parent = (root, None) if whole else (root.list, root)
    usual = DictConfig.__deepcopy__
    with quick_copies():
        assert DictConfig.__deepcopy__ is not usual
        state, ids = anatomy(copy.deepcopy(config), parent)
    assert DictConfig.__deepcopy__ is usual
    assert state == anatomy(copy.deepcopy(config), parent)[0]
    assert not ids & anatomy(config, parent)[1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conf")
    for name, text in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.yaml").write_text(text)
    return folder


@pytest.fixture(scope="module")
def sweep(folder):
    """Hydra's loader, and the sweep's own config."""
    state = copy.deepcopy(Singleton.get_state())  # or later tests would get this version_base
    with hydra.initialize_config_dir(str(folder), version_base="1.3"):
        loader = GlobalHydra.instance().config_loader()
    yield loader, loader.load_configuration("config", ["hydra/launcher=ddp"], RunMode.MULTIRUN)
    Singleton.set_state(state)


@pytest.fixture(scope="module")
def seasoned(sweep):
    """One for all examples, so that each job follows many others."""
    return SweepLoader(*sweep)


def outcome(compose):
    try:
        return repr(anatomy(compose())[0])  # as text, in which nan equals nan
    except Exception as error:
        return type(error), str(error)


@settings(max_examples=40)
@example(["model={depth:nan}"])
@given(st.lists(st.sampled_from(OVERRIDES), max_size=4))
def test_a_job_is_composed_as_hydra_composes_it(sweep, seasoned, overrides):
    loader, master = sweep
    expected = outcome(lambda: loader.load_sweep_config(master, overrides))
    assert [outcome(lambda: seasoned._load_quickly(overrides)) for _ in range(2)] == [expected] * 2


def test_each_choice_of_files_is_found_and_merged_once(sweep, monkeypatch):
    calls = []

    def count(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **options: (calls.append(name), function(*args, **options))[1])

    count(config_loader_impl, "create_defaults_list")
    count(config_loader_impl.ConfigLoaderImpl, "_compose_config_from_defaults_list")
    loader = SweepLoader(*sweep)
    jobs = list(itertools.product([("small", 1), ("large", 9)], range(3)))
    configs = [loader.load([f"model={name}", f"lr={lr}"]) for (name, _), lr in jobs]
    assert [(config.model.depth, config.lr) for config in configs] == [(depth, lr) for (_, depth), lr in jobs]
    assert calls == ["create_defaults_list", "_compose_config_from_defaults_list"] * 2


def test_a_resolver_that_runs_in_the_merge_is_asked_for_each_job(sweep, monkeypatch):
    loader = SweepLoader(*sweep)
    for width in (1, 2):
        monkeypatch.setitem(hydra_state.resolvers(), "head", lambda *_, n=width: OmegaConf.create({"width": n}))
        assert loader.load(["+experiment=merged"]).model.head == {"width": width, "bias": True}


@pytest.mark.skipif(not hydra.__version__.startswith("1.3"), reason="later defaults lists take no resolvers")
def test_a_resolver_that_chooses_a_file_is_asked_for_each_job(sweep, monkeypatch):
    loader = SweepLoader(*sweep)
    for name, depth in (("small", 1), ("large", 9)):
        monkeypatch.setitem(hydra_state.resolvers(), "pick", lambda *_, name=name: name)
        assert loader.load(["+experiment=picked"]).other.depth == depth


JOB = ["model=large", "lr=2", "+seed=1"]


@pytest.mark.parametrize(
    "name, new_name",
    [
        ("create_defaults_list", "make_defaults"),
        ("_compose_config_from_defaults_list", "_merge"),
        ("defaults=defaults_list.defaults, repo=caching_repo", "defaults_list.defaults, caching_repo"),
    ],
)
def test_a_hydra_whose_private_names_have_changed_composes_the_same(sweep, monkeypatch, name, new_name):
    loader, master = sweep
    expected = outcome(lambda: loader.load_sweep_config(master, JOB))
    original = inspect.getsource(config_loader_impl)
    source = re.sub(rf"(?<![\w.]){name}|(?<=self\.){name}".replace(" ", r"\s+"), new_name, original)
    assert source != original
    changed = types.ModuleType("changed")
    changed.__package__ = config_loader_impl.__package__
    monkeypatch.setitem(sys.modules, "changed", changed)
    monkeypatch.setattr(defaults_list, "make_defaults", defaults_list.create_defaults_list, raising=False)
    exec(source, vars(changed))
    ours = SweepLoader(changed.ConfigLoaderImpl(loader.get_search_path()), master)
    assert [outcome(lambda: ours.load(JOB)) for _ in range(2)] == [expected] * 2


def test_a_short_cut_that_gives_another_config_is_found_on_the_first_job(sweep, caplog):
    class Faulty(SweepLoader):
        def _merge_files(self, *args, **options):
            return OmegaConf.merge(super()._merge_files(*args, **options), {"lr": "wrong"})

    loader = Faulty(*sweep)
    assert loader.load([]).lr == "wrong"
    assert [loader.verify([]), loader.load([]).lr, loader.verify([])] == [False, 0.1, True]
    assert caplog.text.count(f"the short cuts gave another result with Hydra {hydra.__version__}") == 1


def test_an_edit_to_a_file_from_the_search_path_reaches_no_later_job(sweep, tmp_path):
    (extra := tmp_path / "added/one.yaml").parent.mkdir()
    extra.write_text("n: 1")
    searching = ["hydra/launcher=ddp", f"hydra.searchpath=[file://{tmp_path}]"]
    own = config_loader_impl.ConfigLoaderImpl(sweep[0].get_search_path())
    loader = SweepLoader(own, own.load_configuration("config", searching, RunMode.MULTIRUN))
    assert loader.load(["+added=one"]).added.n == 1
    extra.write_text("n: 2")
    assert loader.load(["+added=one", "model=large"]).added.n == 1


@pytest.mark.parametrize("is_in_metadata", [False, True])
def test_nodes_with_an_unknown_field_are_copied_by_omegaconf(monkeypatch, is_in_metadata):
    construct = DictConfig.__init__

    def with_a_new_field(node, *args, **options):
        construct(node, *args, **options)
        vars(node._metadata if is_in_metadata else node)["_new"] = []

    assert config_copy.is_safe()
    monkeypatch.setattr(DictConfig, "__init__", with_a_new_field)
    monkeypatch.setattr(config_copy, "is_safe", config_copy.is_safe.__wrapped__)
    usual = DictConfig.__deepcopy__
    with quick_copies():
        assert DictConfig.__deepcopy__ is usual
