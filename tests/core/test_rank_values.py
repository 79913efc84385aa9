"""Which seed, resolver value and override a rank gets. Where the launcher cannot tell, the job stops and says so."""

import random
import re

import pytest

from harness import BOTH_PATHS, free_ports

SEED_BY_RANK = "import random\nrandom.seed(max(RANK, 0))"
DRAW = "note(draw=random.random())"
OWN_DRAWS = [random.Random(rank).random() for rank in range(2)]


@pytest.mark.parametrize("call", ["main()", "sys.exit(main())", "result = main()\n    random.seed(7)"])
def test_a_top_level_seed_is_each_ranks_own_if_the_guard_only_calls_the_task(app, call):
    app.script.write_text(app.write(DRAW, top=SEED_BY_RANK).script.read_text().replace("    main()", f"    {call}"))
    assert "runs in the launcher only" not in app.run(nproc_per_node=2)
    assert app.facts("draw") == OWN_DRAWS


def test_a_guard_that_may_have_seeded_again_asks_and_the_setting_decides(app):
    app.write(DRAW, top=SEED_BY_RANK, guard="if os.environ.get('DEBUG'): random.seed(7)")
    output = app.run(nproc_per_node=2, code=1)
    assert "random.seed is not the same" in output and "Set hydra.launcher.run_in_ranks=script" in output
    assert 1 not in app.facts("rank")
    app.forget_notes()
    app.run(nproc_per_node=2, run_in_ranks="script")
    app.run(nproc_per_node=2, run_in_ranks="script", env={"DEBUG": "1"})
    assert sorted(app.facts("draw")) == sorted([*OWN_DRAWS, *[random.Random(7).random()] * 2])


def test_a_seed_in_a_wrapper_around_the_task_reaches_the_ranks(app):
    app.write(DRAW, top="import random")
    wrapper = "def cli():\n    random.seed(7)\n    main()\n\nif __name__"
    app.script.write_text(app.script.read_text().replace("\n    main()", "\n    cli()").replace("if __name__", wrapper))
    app.run(nproc_per_node=2)
    assert app.facts("draw") == [random.Random(7).random()] * 2


@pytest.mark.matrix
@BOTH_PATHS
def test_a_top_level_that_is_equal_on_all_ranks_goes_with_any_guard(app, start_method):
    top = """
        import random, numpy as np
        random.seed(1); np.random.seed(2); torch.manual_seed(3)
        torch.set_float32_matmul_precision("high"); torch.backends.cudnn.benchmark = True
    """
    task = "note(draws=[random.random(), np.random.rand(), torch.rand(1).item()], threads=torch.get_num_threads())"
    app.write(task, top=top, guard="if False: torch.set_num_threads(5)", torch=True)
    app.run(launcher="basic")
    app.run("+hydra.job.env_set.OMP_NUM_THREADS=1", nproc_per_node=2, start_method=start_method)
    plain, *ranks = app.facts("draws")
    assert ranks == [plain, plain] and app.facts("threads")[1:] == [1, 1]


RESOLVERS = """
    import random, uuid
    rank, shard, AT_IMPORT = RANK, RANK, uuid.uuid4().hex
    def clock():
        time.time()
        return shard  # as if the second had changed between the ranks' calls
    def next_version():
        return len(list(HERE.glob("version*")))
    for name, resolver in {
        "device": lambda: f"cuda:{os.environ.get('LOCAL_RANK')}",
        "by_global": lambda: RANK,
        "plus_rank": lambda base: base + rank,
        "variable": lambda name: os.getenv(name),
        "plus_shard": lambda base, *_: base + shard,
        "random_name": lambda *_: uuid.uuid4().hex,
        "coin": lambda: random.random() < 0.5,
        "clock": clock,
        "next_version": next_version,
        "at_import": lambda *_: AT_IMPORT,
        "random_by_rank": lambda *_: f"{uuid.uuid4().hex}-{RANK}",
    }.items():
        OmegaConf.register_new_resolver(name, resolver)
        OmegaConf.register_new_resolver(f"cached_{name}", resolver, use_cache=True)
"""
SEE = "note(seen=OmegaConf.to_container(cfg, resolve=True))"


def test_a_value_that_is_made_from_the_rank_is_each_ranks_own(app):
    config = """
        own: ['${device:}', '${by_global:}', '${variable:RANK}', '${plus_rank:100}']
        cached: ['${cached_plus_rank:100}', '${cached_plus_rank:100}']
        by_argument: ${plus_shard:100,${oc.env:RANK}}
    """
    app.write(SEE, top=RESOLVERS, config=config).run(nproc_per_node=2)
    assert app.facts("seen") == [
        {"own": [f"cuda:{rank}", rank, str(rank), 100 + rank], "cached": [100 + rank] * 2, "by_argument": 100 + rank}
        for rank in range(2)
    ]


def test_ranks_on_two_nodes_compare_their_values(app):
    app.write(SEE, top=RESOLVERS, config="{own: '${plus_rank:100}', name: '${random_name:}'}")
    meeting = {"nnodes": 2, "master_port": free_ports(4), "nproc_per_node": 2}
    for launcher in [app.start(node_rank=node, **meeting) for node in range(2)]:
        launcher.wait()
    assert [seen["own"] for seen in app.facts("seen")] == [100, 101, 102, 103]
    assert len({seen["name"] for seen in app.facts("seen")}) == 1


def test_a_value_that_is_left_to_chance_is_one_for_all_ranks(app):
    config = f"""
        names: ['${{random_name:}}', '${{random_name:low-rank}}', '${{cached_random_name:}}', '${{cached_at_import:}}']
        others: ['${{clock:}}', '${{cached_random_by_rank:}}', '${{next_version:}}', '${{now:%S%f}}']
        coins: {["${coin:}"] * 40}
    """
    app.write(f"{SEE}; touch('version0')", top=RESOLVERS, config=config).run(nproc_per_node=3)
    first, *others = app.facts("seen")
    assert others == [first, first] and len(set(first["names"])) == 4


@BOTH_PATHS
@pytest.mark.parametrize("run_in_ranks", ["task", "script"])
def test_a_name_that_is_drawn_at_import_is_one_name_if_the_script_never_reads_its_rank(app, start_method, run_in_ranks):
    script = """
        import sys, uuid, hydra, torch, tqdm
        from omegaconf import OmegaConf
        NAME = uuid.uuid4().hex
        OmegaConf.register_new_resolver("name", lambda: NAME)
        hydra.core.config_store.ConfigStore.instance().store("config", {"stored": NAME, "resolved": "${name:}"})
        sys.argv.append(f"+given=n{NAME}")
        @hydra.main(version_base="1.3", config_name="config")
        def main(cfg): print("Names:", cfg.stored, cfg.resolved, cfg.given)
        if __name__ == "__main__": main()
    """
    app.file("app.py", script)
    output = app.run(nproc_per_node=2, start_method=start_method, run_in_ranks=run_in_ranks)
    first, second = re.findall(r"Names: (.+)", output)
    assert first == second


def test_a_value_that_may_be_either_stops_each_attempt_before_the_task(app):
    app.write(SEE, top=RESOLVERS, config="value: 0")
    names = "plus_shard", "at_import", "random_by_rank"
    values = ",".join(f"'${{{name}:100}}'" for name in names)
    app.run(f"value={values}", nproc_per_node=2, max_restarts=1, code=1)
    for name, record in zip(names, app.records(), strict=True):
        assert f"the resolver {name} gives value another value on each rank" in record["failure"]
        assert "use_cache=True" in record["failure"]
    assert not app.notes()


def test_rank_0_does_not_wait_for_ever_and_a_late_rank_checks_for_itself(app):
    top = RESOLVERS + "    RANK == 1 and wait_for(f'begun{JOB}')"
    app.write(f"touch(f'begun{{JOB}}'); {SEE}", top=top, config="value: 0")
    app.run("value='${random_name:}','${plus_shard:100}'", nproc_per_node=2, n_jobs=2, code=1)
    first, second = app.facts("seen")[:2]
    assert first == second and app.statuses() == ["done", "failed"]
    assert "rank 1 failed: the resolver plus_shard" in app.records()[1]["failure"]


@pytest.mark.parametrize(
    "form, line",
    [
        ("command", "sys.argv.append(f'+shard={RANK}')"),
        ("command", "RANK or sys.argv.append('+shard=0')"),
        ("plugin", "sys.argv.append(f'+shard={max(RANK, 0)}')"),
    ],
)
def test_an_override_that_is_computed_from_the_rank_is_refused(app, form, line):
    app.write("note()", top=line)
    command = app.run_command("--nproc-per-node 2") if form == "command" else app.command(nproc_per_node=2)
    output = app.spawn(command).wait(1).output
    assert "rank 1 failed: the script gives Hydra another override for shard" in output and "oc.env:" in output
    assert 1 not in app.facts("rank")


def test_overrides_that_change_no_value_are_not(app):
    top = """
        sys.argv += ["+same=1", "+own='${oc.decode:${oc.env:LOCAL_RANK}}'"]
        if RANK > 0: sys.argv += ["hydra.output_subdir=null", "hydra/job_logging=disabled"]
    """
    app.spawn(app.write(SEE, top=top).run_command("--nproc-per-node 2")).wait()
    assert app.facts("seen") == [{"same": 1, "own": 0}, {"same": 1, "own": 1}]


def test_a_stored_config_that_is_computed_from_the_rank_is_refused_where_it_counts(app):
    top = """
        store = hydra.core.config_store.ConfigStore.instance().store
        store(group="cluster", name="own", node={"size": int(os.environ["WORLD_SIZE"])})
        store(group="cluster", name="fixed", node={"size": 8})
    """
    app.write("return cfg.cluster.size", top=top)
    output = app.spawn(app.run_command("--nproc-per-node 2", "+cluster=own,fixed")).wait(1).output
    assert "stores the config cluster/own with another size" in output
    assert app.values() == [None, 8]
    app.spawn(app.run_command("--nproc-per-node 2", "+cluster=own", "cluster.size=4")).wait()
