"""Configs that were written for Hydra's Optuna sweeper and submitit launcher, with only the plugin's name changed."""

import textwrap

import hydra
import pytest
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.types import RunMode
from omegaconf import OmegaConf

from ddp_launcher.compat.hydra.loader import SweepLoader
from ddp_launcher.compose.composer import Composer, resolve_settings
from ddp_launcher.errors import LauncherError
from ddp_launcher.settings import search_space, submitit
from ddp_launcher.settings.backends import SlurmSettings
from ddp_launcher.settings.schema import read_settings, refuse_unknown
from ddp_launcher.store.sweep_info import SweepInfo
from fake_search import returns_x, search

OURS = "hydra_plugins.hydra_ddp_launcher"
OPTUNA = "hydra_plugins.hydra_optuna_sweeper.optuna_sweeper.OptunaSweeper"
SUBMITIT = "hydra_plugins.hydra_submitit_launcher.submitit_launcher.SlurmLauncher"
SUBMITIT_SETTINGS = f"""{{
    _target_: {SUBMITIT}, submitit_folder: '${{hydra.sweep.dir}}/logs/%j', timeout_min: 90, cpus_per_task: null,
    gpus_per_node: 0, tasks_per_node: 1, mem_gb: 12, nodes: 1, name: '${{hydra.job.name}}', stderr_to_stdout: true,
    partition: 'short,long', qos: null, comment: '', constraint: '', exclude: '', gres: 'gpu:2', cpus_per_gpu: 3,
    gpus_per_task: null, mem_per_gpu: null, mem_per_cpu: 2000, account: 1234, signal_delay_s: 30, max_num_timeout: 0,
    additional_parameters: {{mail-type: END, requeue: true}}, array_parallelism: 4, setup: []
}}"""


@pytest.fixture
def compose(tmp_path):
    def compose(config, *overrides, files={}):  # noqa: B006
        for name, text in {"config": config, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / f"{name}.yaml").write_text(textwrap.dedent(text))
        return GlobalHydra.instance().config_loader().load_configuration("config", list(overrides), RunMode.MULTIRUN)

    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        yield compose


@pytest.fixture
def targets(monkeypatch):
    """The classes that Hydra would build for the sweeper and the launcher."""

    class BuildingBegins(Exception):
        pass

    def targets(config):
        def stop(*_, **__):
            raise BuildingBegins(config.hydra.sweeper._target_, config.hydra.launcher._target_)

        before = OmegaConf.to_container(config)
        with monkeypatch.context() as patch, pytest.raises(BuildingBegins) as begun:
            patch.setattr(Plugins, "_instantiate", stop)
            Plugins.instance().instantiate_sweeper(hydra_context=None, task_function=None, config=config)
        assert OmegaConf.to_container(config) == before
        return begun.value.args

    return targets


def test_old_target_lines_give_way_to_the_defaults_list(compose, targets):
    files = {
        "hydra/launcher/cluster": f"{{defaults: [ddp_slurm], _target_: {SUBMITIT}, partition: short}}",
        "tuning/wide": "# @package _global_\n"
        f"{{defaults: [{{override /hydra/sweeper: ddp_optuna}}], hydra: {{sweeper: {{_target_: {OPTUNA}}}}}}}",
    }
    config = compose("defaults: [_self_, tuning: null]", "tuning=wide", "hydra/launcher=cluster", files=files)
    assert targets(config) == (f"{OURS}.sweeper.DDPOptunaSweeper", f"{OURS}.launcher.DDPSlurmLauncher")


def test_a_plugin_that_is_not_ours_keeps_its_target(compose, targets):
    files = {"hydra/sweeper/theirs": f"_target_: {OPTUNA}", "hydra/launcher/theirs": f"_target_: {SUBMITIT}"}
    assert targets(compose("{}", "hydra/sweeper=theirs", "hydra/launcher=ddp", files=files))[0] == OPTUNA
    assert targets(compose("{}", "hydra/sweeper=ddp_optuna", "hydra/launcher=theirs"))[1] == SUBMITIT


def test_all_of_submitits_settings_are_taken(compose):
    config = compose(f"hydra: {{launcher: {SUBMITIT_SETTINGS}}}", "hydra/launcher=ddp_slurm")
    names = list(config.hydra.launcher)
    refuse_unknown(names, SlurmSettings)
    slurm = read_settings(SlurmSettings, resolve_settings(config, names), {})
    assert (slurm.partition, slurm.account, slurm.timeout_min) == ("short,long", "1234", 90)
    assert not (slurm.comment or slurm.constraint or slurm.exclude)


def test_only_the_run_command_leaves_slurms_settings_aside(compose, targets):
    text = f"hydra: {{launcher: {SUBMITIT_SETTINGS}}}"
    config = compose(text, "hydra/launcher=ddp")
    assert targets(config)[1] == f"{OURS}.launcher.DDPLauncher"
    refuse_unknown(submitit.local_names(config, is_run_command=True), None)
    with pytest.raises(LauncherError, match=r"hydra\.launcher\.partition.*ddp_slurm.*tasks_per_node, see nproc_per"):
        submitit.local_names(config, is_run_command=False)
    with pytest.raises(LauncherError, match=r"has no hydra\.launcher\.qos\. To submit"):
        submitit.local_names(compose(text, "hydra/launcher=ddp", "hydra.launcher.qos=high"), is_run_command=True)


@pytest.mark.skipif(not hydra.__version__.startswith("1.3."), reason="later versions refuse any such file")
def test_a_typo_in_a_swept_file_is_refused(compose):
    files = {"size/big": "# @package _global_\nhydra: {launcher: {nprocs_per_node: 2}}"}
    master = compose("defaults: [_self_, size: null]", "hydra/launcher=ddp", files=files)
    composer = Composer(
        SweepLoader(GlobalHydra.instance().config_loader(), master), None, "sweep", list, {}, SweepInfo()
    )
    with pytest.raises(LauncherError, match=r"nprocs_per_node is not a setting\. The closest is nproc_per_node"):
        composer.compose(["size=big"], 0)


@pytest.mark.parametrize(
    "entry, sweep",
    [
        ("{type: float, low: 0, high: 1}", "float(interval(0,1))"),
        ("{type: float, low: 1e-5, high: 0.1, log: true}", "tag(log,float(interval(1e-05,0.1)))"),
        ("{type: float, low: 0.1, high: 0.3, step: 0.1}", "range(0.1,0.3001,0.1)"),
        ("{type: int, low: 1, high: 4, log: false, step: null}", "int(interval(1,4))"),
        ("{type: int, low: 16, high: 64, step: 16}", "range(16,65,16)"),
        ("{type: categorical, choices: [adam, 3, null, '[8,8]', [4, 4]]}", "choice(adam,3,null,[8,8],[4, 4])"),
    ],
)
def test_search_space_as_overrides(entry, sweep):
    assert search_space.as_overrides(OmegaConf.create(f"model.x: {entry}")) == [f"model.x={sweep}"]


def test_a_search_draws_both_ends_of_a_search_space(tmp_path):
    space = {"+x": {"type": "float", "low": 0.7, "high": 0.8, "step": 0.1}}
    study = search(tmp_path, returns_x, [], search_space=space, n_trials=8, seed=0)
    assert sorted(round(trial.value, 9) for trial in study.trials if trial.value) == [0.7, 0.8]


@pytest.mark.parametrize("entry", ["3", "{type: categorical}", "{type: int, low: 1, high: 4, steps: 2}"])
def test_a_bad_search_space_is_named(entry):
    with pytest.raises(LauncherError, match=r"^hydra\.sweeper\.search_space\.x=.* Use type"):
        search_space.as_overrides(OmegaConf.create(f"x: {entry}"))
