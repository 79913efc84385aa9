"""`hydra-ddp run` and `run_in_ranks=script`. tests/differential compares them with torchrun."""

import os

import pytest

from harness import HYDRA_DDP, free_ports

WHOLE = {
    "top": """
        LOCAL_RANK = os.environ.get("LOCAL_RANK")
        os.environ.setdefault("CACHE", f"cache{LOCAL_RANK}")
        sys.path.append("added")
    """,
    "guard": "note(before=os.environ.get('WORLD_SIZE'))",
    "after": "note(after=sys.path.count('added'))",
}


@pytest.mark.parametrize("form", ["command", "plugin"])
def test_ranks_run_all_of_the_script_and_the_launcher_only_its_start(app, form):
    app.write("note(cache=os.environ['CACHE']); return cfg.x", **WHOLE)
    if form == "command":
        app.spawn(app.run_command("--nproc_per_node=2", "+x=1,2"), {"PET_NPROC_PER_NODE": "3"}).wait()
    else:
        app.run("+x=1,2", nproc_per_node=2, run_in_ranks="script")
    assert app.facts("before") == ["1" if form == "command" else None] + ["2"] * 4
    assert app.facts("cache") == ["cache0", "cache1"] * 2
    assert [note["rank"] for note in app.notes("after")] == [0, 1, 0, 1]
    assert form == "plugin" or app.facts("after") == [1] * 4
    assert app.values() == [1, 2]


def test_the_pass_leaves_the_garbage_collector_as_the_script_has_it(app):
    top = """
        import contextlib, gc
        def collector():
            return [gc.isenabled(), any(each is collector for each in gc.get_objects()), *gc.get_threshold()]
        if JOB < 0:
            os.makedirs("libraries/networkx")  # these names are among the preloaded libraries
            Path("libraries/tqdm.py").write_text("import gc; is_paused = not gc.isenabled()")
            Path("libraries/fsspec.py").write_text("raise ImportError")
            Path("libraries/urllib3.py").touch()
            path, sys.path = sys.path, ["libraries"]
            before = collector()
            import networkx, tqdm
            with contextlib.suppress(ImportError):
                import fsspec
            note(is_same=collector() == before, is_paused=tqdm.is_paused)
            gc.disable()
            import urllib3
            note(is_enabled=gc.isenabled())
            sys.path = path
    """
    app.write("pass", top=top)
    app.spawn(app.run_command("")).wait()
    assert (app.facts("is_paused"), app.facts("is_same"), app.facts("is_enabled")) == ([True], [True], [False])


def test_the_launchers_pass_is_a_world_of_one_that_needs_no_gpu(app):
    guard = """
        if JOB < 0:
            torch.cuda.set_device(0)
            dist.init_process_group("nccl", init_method="tcp://127.0.0.1:1", rank=1, world_size=8)
            dist.barrier()
            note(size=dist.get_world_size())
        note(seen=os.environ["SLURM_PROCID"])
    """
    app.spawn(app.write("pass", guard=guard, torch=True).run_command(""), {"SLURM_PROCID": "5"}).wait()
    assert app.facts("size") == [1]
    assert app.facts("seen") == ["0", "0"]


@pytest.mark.parametrize("form, fails", [("command", False), ("command", True), ("plugin", False), ("plugin", True)])
def test_the_launcher_runs_none_of_its_callers_exit_code(app, form, fails):
    guard = """
        import atexit, contextlib, subprocess
        atexit.register(note, ended="atexit")
        atexit.register(Path("by-library").write_text, str(JOB))
        left_open = open("left-open", "a"); left_open.write(str(JOB))
        server = subprocess.Popen(["sleep", "1000"])
        run = main
        def main():
            with contextlib.ExitStack() as stack:
                stack.callback(note, ended="with")
                stack.callback(server.kill)
                try:
                    run()
                finally:
                    note(ended="finally")
    """
    top = """
        from hydra.experimental.callback import Callback
        class Heard(Callback):
            def on_multirun_end(self, config, **_): print("the multirun has ended")
    """
    app.write(f"assert not {fails}", top=top, guard=guard, config="hydra: {callbacks: {a: {_target_: __main__.Heard}}}")
    command = app.run_command("") if form == "command" else app.command(run_in_ranks="script")
    output = app.spawn(command).wait(int(fails)).output
    assert [(note["job"], note["ended"]) for note in app.notes()] == [(0, "finally"), (0, "with"), (0, "atexit")]
    assert [(app.folder / name).read_text() for name in ("by-library", "left-open")] == ["0", "0"]
    assert ("Error executing job" if fails else "the multirun has ended") in output


def test_what_follows_the_task_counts(app):
    app.write(
        "return JOB",
        top="""
            from hydra.experimental.callback import Callback
            class Heard(Callback):
                def on_job_end(self, config, job_return, **_):
                    note(heard=[config.hydra.job.num, job_return.status.name])
        """,
        config="hydra: {callbacks: {heard: {_target_: __main__.Heard}}}",
        after="if JOB == 1: raise ValueError('late')\nif JOB == 2: os._exit(0)",
    )
    assert "ValueError: late" in app.spawn(app.run_command("", "+x=0,1,2")).wait(1).output
    assert list(zip(app.statuses(), app.values(), strict=True)) == [("done", 0), ("failed", None), ("done", 2)]
    assert sorted(app.facts("heard")) == [[0, "COMPLETED"], [1, "FAILED"], [2, "COMPLETED"]]


def test_a_script_that_catches_the_exit_does_not_hide_a_failure(app):
    app.write("raise ValueError")
    app.script.write_text(app.script.read_text().replace("    main()", "    try: main()\n    except SystemExit: pass"))
    app.spawn(app.run_command("")).wait(1)
    assert app.statuses() == ["failed"]


@pytest.mark.parametrize(
    "words, text",
    [
        ("--nproc-per-node two app.py", "--nproc-per-node=two is not valid"),
        ("--virtual_local_rank app.py", "lacks torchrun's option --virtual-local-rank"),
        ("--no-such app.py", "unrecognized arguments: --no-such"),
        ("app.py --nproc-per-node 2", "Put --nproc-per-node before app.py"),
        ("app.py +hydra.sweeper.final_params={seed:range(2,5)}", "final_params={seed:'range(2,5)'}"),
        ("missing.py", "missing.py is no file"),
        ("-m app.py", "A sweep needs no -m"),
        ("-m app.missing", "there is no such module"),
        ("app.py hydra/launcher=basic", "hydra/launcher=basic does not go with"),
        ("app.py hydra.launcher.run_in_ranks=task", "run_in_ranks=task does not go with"),
        ("no_hydra.py", "ended without entering Hydra"),
        ("needs_two.py", "runs the script once by itself, with WORLD_SIZE=1"),
    ],
)
def test_refusals(app, words, text):
    app.write("note()").file("no_hydra.py", "")
    app.file("needs_two.py", "import os; assert os.environ['WORLD_SIZE'] == '2'")
    run = app.spawn([*HYDRA_DDP, "run", *words.split()]).wait(None)
    assert run.process.returncode and text in run.output
    assert not app.notes()


def test_options_reach_the_settings(app):
    app.write("print('said'); note(seen=[os.environ[name] for name in ('MASTER_PORT', 'TORCHELASTIC_RUN_ID')])")
    port = free_ports(1)
    options = f"--standalone --nnodes 1:1 --nproc-per-node 2 --master_port {port} --rdzv-id a,b -t 3"
    output = app.spawn(app.run_command(f"{options} --local-ranks-filter 1")).wait().output
    assert app.facts("seen") == [[str(port), "a,b-0"]] * 2
    assert "Ignoring torchrun's option --tee" in output
    assert "rank 1] said" in output and "rank 0] said" not in output
    assert (app.sweep_dir / "0/console/rank0.log").read_text() == "said\n"


def test_hydras_own_commands_start_no_job(app):
    output = app.spawn([*app.write("note()", after="note()").run_command(""), "--cfg", "hydra"]).wait().output
    assert "run_in_ranks: script" in output
    assert not app.notes()


def test_one_job_goes_to_the_run_folder_that_the_user_chose(app):
    config = """
        x: 0
        root: ${hydra:runtime.cwd}
        hydra:
          run: {dir: "${root}/single${count:}"}
          sweep: {dir: "${root}/many"}
    """
    top = "import itertools; OmegaConf.register_new_resolver('count', lambda calls=itertools.count(): next(calls))"
    app.write("pass", top=top, config=config)
    app.spawn([*HYDRA_DDP, "run", app.script]).wait()
    (single,) = app.folder.glob("single*")
    assert (single / ".hydra/config.yaml").exists() and (single / ".ddp").exists()
    assert not (app.folder / "many").exists()
    output = app.spawn([*HYDRA_DDP, "run", app.script, "x=1,2", "hydra.run.dir=other"]).wait().output
    assert (app.folder / "many/1/.hydra").exists() and "hydra.run.dir has no effect in a sweep" in output


def test_warnings_are_shown_although_hydra_logging_is_disabled(app):
    app.write("pass", config="x: 0")
    overrides = ["x=1,2", "hydra.run.dir=other", "hydra/hydra_logging=disabled"]
    output = app.spawn([*HYDRA_DDP, "run", app.script, *overrides]).wait().output
    assert output.count("hydra.run.dir has no effect in a sweep") == 1 and "Launching" not in output


def test_variables_that_a_script_sets_around_its_imports_keep_it_warm_if_they_can(app):
    app.write(
        "note(seen=[warm, sympy.IMPORTED_WITH])",
        top="""
            os.environ["ABOVE"] = os.environ.get("WANTED", "same")
            import sympy
            warm = sympy.IMPORTED_BY != os.getpid()
        """,
        guard="os.environ['BELOW'] = str(RANK)",
    )
    # A stand-in under the name of a library that is preloaded.
    code = "import os; IMPORTED_BY, IMPORTED_WITH = os.getpid(), [os.environ.get('ABOVE'), os.environ.get('BELOW')]"
    app.file("site-packages/sympy.py", code)
    command = app.run_command("", "+x=same,other", "+hydra.job.env_set.WANTED=${x}")
    app.spawn(command, {"PYTHONPATH": str(app.folder / "site-packages")}).wait()
    assert app.facts("seen") == [[True, ["same", None]], [False, ["other", None]]]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core gains nothing by it")
@pytest.mark.parametrize(
    "override, is_kept",
    [("+x=1,2", True), ("+hydra.job.env_set.TQDM_DISABLE=1", False), ("hydra.launcher.preload=[auto,psutil]", False)],
)
def test_the_fork_server_starts_beside_the_pass_and_is_kept_only_if_it_suits(app, override, is_kept):
    top = """
        import psutil, tqdm
        JOB < 0 and note(fork_server=psutil.Process().children()[0].pid)
    """
    task = """
        note(fork_server=psutil.Process().parent().ppid())
        os.environ["torchdynamo_verbose".upper()] = "1"
    """
    app.write(task, top=top, torch=True)
    output = app.spawn(app.run_command("", override), {"OMP_NUM_THREADS": "1"}).wait().output
    assert "the task sets TORCHDYNAMO_VERBOSE, but torch's compiler was imported ahead" in output
    early, *used = app.facts("fork_server")
    assert {pid == early for pid in used} == {is_kept}


def test_a_config_that_chooses_slurm_never_runs_here(app):
    app.write("note()", config="{defaults: [_self_, {override hydra/launcher: ddp_slurm}]}")
    assert "add hydra/launcher=ddp_slurm" in app.spawn(app.run_command("")).wait(1).output
    assert not app.notes()


def test_a_config_for_submitit_runs_here_and_ones_own_launcher_file_is_not_lost(app):
    target = "hydra_plugins.hydra_submitit_launcher.submitit_launcher.SlurmLauncher"
    config = f"""
        defaults: [_self_, override hydra/launcher: submitit_slurm]
        hydra: {{launcher: {{_target_: {target}, partition: gpu, tasks_per_node: 8}}}}
    """
    output = app.write("note()", config=config).spawn(app.run_command("--nproc-per-node 2")).wait().output
    assert len(app.notes()) == 2 and "without the config's hydra.launcher.partition" in output
    app.file("hydra/launcher/three.yaml", "{defaults: [ddp], nproc_per_node: 3}")
    app.write("note()", config="defaults: [_self_, override hydra/launcher: three]")
    assert "add hydra/launcher=three" in app.spawn(app.run_command("")).wait(1).output
    app.spawn(app.run_command("", "hydra/launcher=three")).wait()
    assert len(app.notes()) == 2 + 3


@pytest.mark.parametrize("form", ["command", "plugin"])
def test_a_path_object_in_sys_path_is_ignored_as_python_ignores_it(app, form):
    app.file("parts/late.py", "WORD = 'found'")
    add = "sys.path.insert(0, HERE); sys.path.append(HERE / 'parts')"
    app.write(f"{add}; import parts.late; return parts.late.WORD", top=add)
    app.spawn(app.run_command("") if form == "command" else app.command()).wait()
    assert app.values() == ["found"]


def test_an_ignored_setting_of_submitits_may_have_a_dead_reference(app):
    app.write("return 1", config="hydra: {launcher: {submitit_folder: '${paths.gone}/%j'}}")
    app.spawn(app.run_command("")).wait()
    assert app.values() == [1]
