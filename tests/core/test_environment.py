"""What a rank finds in its environment and its config."""

from harness import BOTH_PATHS


@BOTH_PATHS
def test_env_set_reaches_the_first_line_of_its_own_job_only(app, start_method):
    app.write(
        "note(first=FIRST, num=HydraConfig.get().job.num)",
        top="FIRST = [os.environ.get(name) for name in ('ONLY_A', 'ONLY_B', 'NUM', 'LR', 'DIR')]",
        config="""
            defaults: [_self_, {env: a}]
            lr: 0.5
            hydra: {job: {env_set: {NUM: "${hydra.job.num}", LR: "lr=${lr}", DIR: "${hydra:runtime.output_dir}"}}}
        """,
        guard="import atexit; before = dict(os.environ); atexit.register(lambda: note(same=os.environ == before))",
    )
    for name in "ab":
        app.file(f"env/{name}.yaml", f"# @package _global_\nhydra: {{job: {{env_set: {{ONLY_{name.upper()}: x}}}}}}")
    app.run("env=a,b", nproc_per_node=2, n_jobs=2, start_method=start_method)
    job_0 = ["x", None, "0", "lr=0.5", str(app.sweep_dir / "0")]
    job_1 = [None, "x", "1", "lr=0.5", str(app.sweep_dir / "1")]
    assert app.facts("first") == [job_0, job_0, job_1, job_1]
    assert app.facts("num") == [note["job"] for note in app.notes("num")] == [0, 0, 1, 1]
    assert app.facts("same") == [True]


@BOTH_PATHS
def test_values_arrive_as_text(app, start_method):
    app.write(
        "note(values={name: os.environ[name] for name in 'ABCDEFGH'})",
        config=r"""
            hydra:
              job:
                env_copy: [H]
                env_set:
                  A: 3
                  B: true
                  C: "two  words 'single' \"double\""
                  D: $(touch injected); `id` $HOME
                  E: naïve 日本語
                  F: ''
                  G: \${not.a.key}
        """,
    )
    app.run(nproc_per_node=2, start_method=start_method, env={"H": "${copied} \\"})
    values = ["3", "True", "two  words 'single' \"double\"", "$(touch injected); `id` $HOME", "naïve 日本語", ""]
    expected = dict(zip("ABCDEFGH", [*values, "${not.a.key}", "${copied} \\"], strict=True))
    assert app.facts("values") == [expected, expected]
    assert not (app.folder / "injected").exists()


def test_identity_replaces_what_an_outer_launcher_left(app):
    app.write("note(env=dict(os.environ))")
    left_over = {"RANK": "7", "MASTER_PORT": "1", "TORCHELASTIC_USE_AGENT_STORE": "True", "SLURM_PROCID": "0"}
    app.run(nproc_per_node=2, max_restarts=3, env=left_over)
    first, second = app.facts("env")
    assert first["TORCHELASTIC_RUN_ID"] == second["TORCHELASTIC_RUN_ID"]
    assert second.items() >= {
        **dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK", "SLURM_PROCID"], "1"),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"], "2"),
        **dict.fromkeys(["GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "DDP_JOB_NUM"], "0"),
        "GROUP_WORLD_SIZE": "1",
        "TORCHELASTIC_MAX_RESTARTS": "3",
        "MASTER_ADDR": "127.0.0.1",
    }.items()  # fmt: skip
    assert int(second["MASTER_PORT"]) >= 20000
    assert not second.keys() & {"TORCHELASTIC_USE_AGENT_STORE", "DDP_LAUNCHER_KEY", "OMPI_COMM_WORLD_RANK"}


def test_a_task_may_delete_its_variables(app):
    app.write("del os.environ['X']; return 1").run("+hydra.job.env_set.X=1")
    assert app.values() == [1]


def test_a_single_ranks_attempts_see_one_config_and_a_cached_resolver_reaches_env_set(app):
    app.write(
        "note(token=cfg.token, same=cfg.cached == os.environ['X']); assert ATTEMPT",
        top="""
            import uuid
            OmegaConf.register_new_resolver("token", lambda: uuid.uuid4().hex)
            OmegaConf.register_new_resolver("cached", lambda: uuid.uuid4().hex, use_cache=True)
        """,
        config="{token: '${token:}', cached: '${cached:}'}",
    )
    app.run("+hydra.job.env_set.X=${cached}", max_restarts=1)
    first, second = app.facts("token")
    assert (first, app.facts("same")) == (second, [True, True])


@BOTH_PATHS
def test_all_ranks_and_attempts_see_one_config(app, start_method):
    app.write(
        """
        fixed = [cfg.stamp, cfg.nested[0].token, cfg.from_env, HydraConfig.get().runtime.output_dir]
        cfg.base = 5
        note(fixed=fixed, own=cfg.own, doubled=cfg.doubled)
        touch(f"{JOB}-{RANK}"); wait_for(f"{JOB}-0", f"{JOB}-1")
        assert ATTEMPT == 1 or RANK == 0
        """,
        top="""
            import uuid
            OmegaConf.register_new_resolver("token", lambda: uuid.uuid4().hex)
            OmegaConf.register_new_resolver("double", lambda x: 2 * x)
            OmegaConf.register_new_resolver("getenv", os.getenv)
        """,
        config="""
            stamp: ${now:%H%M%S%f}
            nested: [{token: "${token:}"}]
            from_env: ${getenv:X}
            own: ${oc.env:RANK}
            base: 1
            doubled: ${double:${base}}
        """,
    )
    overrides = ["+x=1,2", "+hydra.job.env_set.X=set", "hydra.sweep.subdir=${token:}"]
    app.run(*overrides, nproc_per_node=2, max_restarts=1, start_method=start_method)
    fixed = app.facts("fixed")
    assert fixed == [fixed[0]] * 4 + [fixed[4]] * 4
    assert fixed[0][1] != fixed[4][1]
    assert fixed[0][2] == "set"
    assert app.facts("own") == ["0", "1"] * 4
    assert app.facts("doubled") == [10] * 8
