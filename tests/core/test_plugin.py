"""Choosing the launcher, kinds of apps, and what stays as under the basic launcher."""

import json
import sys

import pytest

from harness import BOTH_PATHS, PRELUDE, settings


def test_chosen_in_a_defaults_list(app):
    app.write("note()", config="{defaults: [_self_, {override hydra/launcher: ddp}], hydra: {mode: MULTIRUN}}")
    app.spawn([sys.executable, app.script, *settings(nproc_per_node=2)]).wait()
    assert app.facts("rank") == [0, 1]


def test_chosen_by_a_config_that_extends_it(app):
    app.write("note()").file("hydra/launcher/three.yaml", "{defaults: [ddp], nproc_per_node: 3}")
    app.run(launcher="three")
    assert app.facts("rank") == [0, 1, 2]


@BOTH_PATHS
def test_an_app_without_torch_never_loads_it(app, start_method):
    app.write(
        "note(torch='torch' in sys.modules)",
        guard="import atexit; atexit.register(lambda: note(torch='torch' in sys.modules))",
    )
    app.run(start_method=start_method)
    assert app.facts("torch") == [False, False]


def test_discovery_imports_none_of_the_machinery(app):
    app.write("note(loaded=[m for m in ('torch', 'joblib', 'rich', 'ddp_launcher') if m in sys.modules])")
    app.spawn([sys.executable, app.script]).wait()
    assert app.facts("loaded") == [[]]


@pytest.mark.parametrize("entry", ["pkg", "pkg.train", "unguarded script"])
def test_ways_to_start_an_app(app, entry):
    task = "\n@hydra.main(version_base='1.3')\ndef main(cfg):\n    note(seen=AT_IMPORT)\n"
    prelude = PRELUDE.format(here=str(app.folder))
    app.file("pkg/__init__.py", "import os\nAT_IMPORT = os.environ.get('X')")
    app.file("pkg/__main__.py", "from .train import main\nmain()")
    app.file("pkg/train.py", f"{prelude}from . import AT_IMPORT{task}if __name__ == '__main__':\n    main()")
    app.file("app.py", f"{prelude}from pkg import AT_IMPORT{task}main()\nnote(after=True)")
    python, script, *arguments = app.command("+x=a,b", "+hydra.job.env_set.X=${x}", nproc_per_node=2)
    app.spawn([python, *([script] if "script" in entry else ["-m", entry]), *arguments]).wait()
    assert app.facts("seen") == ["a", "a", "b", "b"]
    assert [note["rank"] for note in app.notes("after")] == ([-1] if "script" in entry else [])


def test_the_top_level_finds_its_own_options_and_folder_again(app):
    app.write(
        "note(seen=[OPTIONS.epochs, os.getcwd(), sys.argv[1]])",
        top="""
            import argparse
            parser = argparse.ArgumentParser()
            parser.add_argument("--epochs", default="1")
            OPTIONS, sys.argv[1:] = parser.parse_known_args()
            os.chdir("sub")
        """,
    )
    (app.folder / "sub").mkdir()
    python, _, *arguments = app.command()
    app.spawn([python, "app.py", "--epochs", "50", *arguments]).wait()
    assert app.facts("seen") == [["50", str(app.folder / "sub"), "-m"]]


def test_one_compound_statement_under_the_guard_draws_the_notice(app):
    app.script.write_text(app.write("pass").script.read_text().replace("    main()", "    if True: main()"))
    assert "runs in the launcher only" in app.run()


def test_a_module_that_sweeps_at_import_is_told_to_use_a_guard(app):
    app.file("pkg/__init__.py", "")
    app.file("pkg/eager.py", "import hydra\n@hydra.main(version_base='1.3')\ndef main(cfg): pass\nmain()")
    app.file("app.py", "import pkg.eager")
    assert 'under `if __name__ == "__main__":`' in app.run(code=1)


def test_what_the_guard_holds_runs_once_and_its_registrations_travel(app):
    app.write(
        "note(value=cfg.value, stored=hydra.compose(overrides=['+late=one']).late.n)",
        config="value: ${triple:2}",
        guard="""
            note(guard=True)
            FACTOR = 3
            OmegaConf.register_new_resolver("triple", lambda x: x * FACTOR)
            hydra.core.config_store.ConfigStore.instance().store(group="late", name="one", node={"n": 1})
        """,
    )
    output = app.run("+x=1,2")
    assert (app.facts("guard"), app.facts("value"), app.facts("stored")) == ([True], [6, 6], [1, 1])
    assert output.count("runs in the launcher only") == 1


SEEN = """
    cudnn, cuda = torch.backends.cudnn, torch.backends.cuda
    note(
        draws=[random.random(), np.random.rand(), torch.rand(1).item()],
        settings=[
            str(torch.get_default_dtype()), torch.get_float32_matmul_precision(), torch.get_num_threads(),
            torch.get_deterministic_debug_mode(), cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32,
            cuda.flash_sdp_enabled(), torch.is_anomaly_enabled(), sys.getrecursionlimit(),
            torch.multiprocessing.get_start_method(), torch.multiprocessing.get_sharing_strategy(),
        ],
    )
"""
PREPARE = """
    import random, numpy as np

    def prepare():
        random.seed(3407); np.random.seed(5); torch.manual_seed(2**60 + 7)
        random.random(), np.random.rand(), torch.rand(3)
        torch.set_default_dtype(torch.float64); torch.set_float32_matmul_precision("high"); torch.set_num_threads(3)
        torch.use_deterministic_algorithms(True, warn_only=True); torch.autograd.set_detect_anomaly(True)
        cudnn = torch.backends.cudnn
        cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32 = False, True, False
        torch.backends.cuda.enable_flash_sdp(False); sys.setrecursionlimit(4321)
        torch.multiprocessing.set_start_method("spawn"); torch.multiprocessing.set_sharing_strategy("file_system")
"""


@BOTH_PATHS
@pytest.mark.matrix
def test_seeds_and_settings_from_under_the_guard_hold_as_in_a_plain_run(app, start_method):
    app.write(SEEN, top=PREPARE, guard="prepare(); note(guard=True)", torch=True)
    app.spawn([sys.executable, app.script]).wait()
    app.run(nproc_per_node=2, start_method=start_method)
    plain, *ranks = ([note["draws"], note["settings"]] for note in app.notes("draws"))
    assert ranks == [plain, plain]
    assert plain[1] == ["torch.float64", "high", 3, 1, False, True, False, False, True, 4321, "spawn", "file_system"]
    assert app.facts("guard") == [True, True]  # once in each command


def test_ranks_keep_their_own_seeds_and_get_nothing_that_the_guard_did_not_set(app):
    top = "import random, numpy as np\ntorch.manual_seed(RANK + 10)"
    task = "note(seed=torch.initial_seed(), draws=[random.random(), np.random.rand()]); JOB and only_here"
    app.write(task, top=top, after="only_here = 1", torch=True).run("+x=0,1", nproc_per_node=2, code=1)
    assert app.facts("seed")[:2] == [10, 11]
    assert len({number for draws in app.facts("draws")[:3] for number in draws}) == 6
    assert "binds only_here under its `__main__` guard" in (app.sweep_dir / "1/failure.txt").read_text()


def test_a_script_that_overwrites_its_first_environment_in_memory(app):
    """As setproctitle does, to make room for a title."""
    top = """
        import ctypes
        start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[47:49])
        if RANK < 0:
            for name, value in os.environ.items():
                os.putenv(name, value)
            ctypes.memset(start, 0, end - start)
    """
    app.write("return os.environ.get('DATASET')", top=top).run(run_in_ranks="script", env={"DATASET": "mine"})
    assert app.values() == ["mine"]


def test_a_task_without_a_name_sees_its_ranks_globals(app):
    app.file(
        "app.py",
        PRELUDE.format(here=str(app.folder))
        + "if __name__ == '__main__':\n"
        + "    extra = 5\n"
        + "    hydra.main(version_base='1.3')(lambda cfg: note(value=RANK + extra))()\n",
    )
    app.run(nproc_per_node=2)
    assert app.facts("value") == [5, 6]


def test_structured_configs_keep_the_scripts_own_types(app):
    app.write(
        "note(same=[cfg.shape.kind is Kind.B, isinstance(OmegaConf.to_object(cfg.shape), Shape)])",
        top="""
            import dataclasses, enum
            class Kind(enum.Enum):
                A = 1
                B = 2
            @dataclasses.dataclass
            class Shape:
                kind: Kind = Kind.A
            hydra.core.config_store.ConfigStore.instance().store(group="shape", name="base", node=Shape)
        """,
    )
    app.run("+shape=base", "shape.kind=B", nproc_per_node=2)
    assert app.facts("same") == [[True, True]] * 2


CALLBACK = """
    from hydra.experimental.callback import Callback
    class Noting(Callback):
        def on_multirun_start(self, **_): note(event="sweep start")
        def on_multirun_end(self, **_): note(event="sweep end")
        def on_job_start(self, config, task_function, **_): note(event=f"start {config.x} {task_function.__name__}")
        def on_job_end(self, config, job_return, **_): note(event=f"end {config.x} {job_return.status.name}")
"""
WITH_CALLBACK = "hydra: {callbacks: {noting: {_target_: __main__.Noting}}}"


def test_callbacks_folders_and_saved_configs_are_as_under_the_basic_launcher(app):
    app.write("note(cwd=os.getcwd()); log.info('hello')", top=CALLBACK, config="y: ${x}\n" + WITH_CALLBACK)
    seen = {}
    for launcher, extra in (("basic", {}), ("ddp", {"nproc_per_node": 2, "n_jobs": 1})):
        app.sweep_dir = app.folder / launcher
        app.run("+x=1,2", "hydra.job.chdir=true", "hydra.sweep.subdir=x${x}", launcher=launcher, **extra)
        seen[launcher] = (
            [note["event"] for note in sorted(app.notes("event"), key=lambda note: note["time"])],
            {cwd.replace(str(app.sweep_dir), "") for cwd in app.facts("cwd")},
            [(app.sweep_dir / "x2/.hydra" / name).read_text() for name in ("config.yaml", "overrides.yaml")],
            (app.sweep_dir / "x2/app.log").read_text().split("]", 1)[1],
            (app.sweep_dir / "multirun.yaml").exists(),
        )
        app.forget_notes()
    assert seen["ddp"] == seen["basic"]
    assert len(seen["ddp"][0]) == 6


def test_on_job_end_fires_once_when_another_rank_fails(app):
    app.write(
        "touch('up') if RANK == 0 else wait_for('up'); assert RANK == 0; wait_for('never')",
        top=CALLBACK,
        config=WITH_CALLBACK,
    )
    app.run("+x=1", nproc_per_node=2, code=1)
    assert [event for event in app.facts("event") if event.startswith("end")] == ["end 1 FAILED"]


def test_callbacks_that_cannot_be_pickled_are_made_again(app):
    top = CALLBACK + "        def __init__(self): import threading; self.lock = threading.Lock()\n"
    app.write("pass", top=top, config=WITH_CALLBACK).run("+x=1")
    assert "end 1 COMPLETED" in app.facts("event")


@pytest.mark.parametrize("from_thread", [False, True])
def test_a_sweeper_of_ones_own_gets_results_in_order(app, from_thread):
    app.file(
        "hydra_plugins/own_sweeper.py",
        f"""
        import json, threading
        from hydra.core.plugins import Plugins
        from hydra.plugins.sweeper import Sweeper

        class Own(Sweeper):
            def __init__(self, **_): pass
            def setup(self, **parts):
                self.launcher = Plugins.instance().instantiate_launcher(**parts)
            def sweep(self, arguments):
                thread = threading.Thread(target=self.launch)
                (thread.start(), thread.join()) if {from_thread} else self.launch()
            def launch(self):
                results = self.launcher.launch([["+x=1"], ["+x=2"]], initial_job_idx=7)
                print("RESULTS", json.dumps([
                    [r.return_value.x, type(r.return_value).__module__, r.overrides, r.cfg.x, r.hydra_cfg.hydra.job.num]
                    for r in results
                ]))
        """,
    )
    app.write(
        "wait_for('8') if JOB == 7 else touch('8'); cfg.x += 10; return Result(cfg.x)",
        top="import collections\nResult = collections.namedtuple('Result', 'x')",
    )
    output = app.run("hydra.sweeper._target_=hydra_plugins.own_sweeper.Own", n_jobs=2)
    results = json.loads(output.partition("RESULTS ")[2].splitlines()[0])
    assert results == [[11, "__main__", ["+x=1"], 11, 7], [12, "__main__", ["+x=2"], 12, 8]]


def test_a_launcher_driven_by_hand(app):
    app.file(
        "app.py",
        """
        import hydra
        from hydra._internal.callbacks import Callbacks
        from hydra.core.global_hydra import GlobalHydra
        from hydra.core.plugins import Plugins
        from hydra.types import HydraContext

        with hydra.initialize(version_base="1.3"):
            config = hydra.compose(overrides=["hydra/launcher=ddp"], return_hydra_config=True)
            context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks())
            launcher = Plugins.instance().instantiate_launcher(context, lambda cfg: cfg.x * 2, config)
            print("RESULTS", [result.return_value for result in launcher.launch([["+x=1"], ["+x=2"]], 0)])
        """,
    )
    assert "RESULTS [2, 4]" in app.spawn([sys.executable, app.script]).wait().output


def test_edits_during_the_sweep_change_no_waiting_job(app):
    task = """
        import multiprocessing
        note(value=cfg.value)
        wait_for("edited")
        if JOB == 3:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                note(value=pool.apply(word))
    """
    app.write(task, top="def word(): return 'before'", config="value: before")
    run = app.start("+x=range(4)", "hydra.sweeper.max_batch_size=2", n_jobs=1)
    app.wait_for_notes(1)
    app.write("note(value='edited script')", top="def word(): return 'after'", config="value: after").touch("edited")
    run.wait()
    assert app.facts("value") == ["before"] * 5


def test_a_free_slot_is_refilled_while_a_slow_job_runs(app):
    app.write("wait_for('1', '2', '3') if JOB == 0 else touch(str(JOB))").run("+x=range(4)", n_jobs=2)
    assert app.statuses() == ["done"] * 4
