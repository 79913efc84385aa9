"""What makes a job new for a resume, and what does not."""

import json
import time

import hydra
import pytest
from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode
from omegaconf import OmegaConf

from ddp_launcher.compat.hydra.loader import SweepLoader
from ddp_launcher.compose.composer import Composer
from ddp_launcher.protocol.node import NodeInfo
from ddp_launcher.store.sweep_info import SweepInfo


@pytest.fixture
def identify(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    for name in "ab":
        (tmp_path / f"data/{name}.yaml").write_text("{}")

    def identify(config, *overrides, num=0, **variables):
        (tmp_path / "config.yaml").write_text(config)
        with monkeypatch.context() as patch, hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
            for name, value in variables.items():
                patch.setenv(name, value)
            loader = GlobalHydra.instance().config_loader()
            master = loader.load_configuration("config", ["hydra/launcher=ddp"], RunMode.MULTIRUN)
            nodes = [NodeInfo("node", (), 8, 1, "")]
            job = Composer(SweepLoader(loader, master), None, "", lambda _: nodes, {}, SweepInfo()).compose(
                overrides, num
            )
        return job.fingerprint, job.resolved

    return identify


def test_values_choices_and_env_set_count(identify):
    jobs = [
        identify("x: 0"),
        identify("x: 0", "x=1"),
        identify("{x: 0, depth: 2}"),
        identify("x: 0", "+hydra.job.env_set.MODE=fast"),
        identify("x: 0", "+data=a"),
        identify("x: 0", "+data=b"),
    ]
    assert len(set(jobs)) == len(jobs) and identify("x: 1") == jobs[1]


def test_the_number_counts_only_if_the_config_uses_it(identify):
    assert identify("x: ${hydra:job.num}", num=0) != identify("x: ${hydra:job.num}", num=1)
    assert identify("x: 0", num=0) == identify("x: 0", num=1)


@pytest.mark.parametrize(
    "config, variable",
    [
        ("x: ${oc.env:DATA,none}", "DATA"),
        ("x: ${oc.env:SLURM_ARRAY_TASK_ID}", "SLURM_ARRAY_TASK_ID"),
        ("x: ${oc.env:MASTER_SEED}", "MASTER_SEED"),
        ("x: ${oc.env:PET_DATA_DIR}", "PET_DATA_DIR"),
        ("x: ${oc.env:'SEED'}", "SEED"),
        ("{name: SEED, x: '${oc.decode:${oc.env:${name}}}'}", "SEED"),
        ("{x: '${oc.env:MASTER_SEED}', hydra: {job: {env_copy: [MASTER_SEED]}}}", "MASTER_SEED"),
        ("x: ${oc.env:WORLD_SIZE}", "PET_NPROC_PER_NODE"),
        ("{x: '${hydra:launcher.nproc_per_node}', hydra: {launcher: {nproc_per_node: '${oc.env:N}'}}}", "N"),
    ],
)
def test_a_reference_counts_however_it_is_spelled(identify, config, variable):
    first, again, second = (identify(config, **{variable: value}) for value in "112")
    assert first == again != second


def test_where_a_job_runs_and_what_a_resolver_draws_do_not_count(identify):
    references = ["oc.env:SLURM_JOB_ID", "oc.env:MASTER_PORT,0", "hydra:runtime.output_dir", "draw:", "now:%f"]
    config = json.dumps({"x": [f"${{{reference}}}" for reference in references]})
    OmegaConf.register_new_resolver("draw", time.time)
    try:
        elsewhere = identify(config, "hydra.sweep.dir=moved", SLURM_JOB_ID="2", MASTER_PORT="5", PET_NPROC_PER_NODE="2")
        assert identify(config, SLURM_JOB_ID="1") == elsewhere
    finally:
        OmegaConf.clear_resolver("draw")
