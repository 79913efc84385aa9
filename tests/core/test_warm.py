"""A rank that is forked from a fork server behaves as one with a new interpreter does."""

import os
import subprocess
import sysconfig
from pathlib import Path

import pytest

from harness import BOTH_PATHS


@pytest.fixture
def library(app):
    return app.library


def compile_library(app, name, code):
    source = app.file(f"{name}.c", code)
    subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", app.folder / name, source], check=True)
    return app.folder / name


@BOTH_PATHS
def test_variables_that_torch_and_python_read_at_import(app, start_method):
    app.write(
        """
        logs = logging.getLogger("torch._dynamo").getEffectiveLevel()
        note(seen=[logs, torch.get_num_threads(), sys.flags.hash_randomization, hash("text") if JOB == 3 else None])
        """,
        config="""
            x: a
            logs: {a: -dynamo, b: +dynamo, c: -dynamo, d: -dynamo}
            threads: {a: 1, b: 1, c: 2, d: 1}
            seeds: {a: 0, b: 0, c: 0, d: 7}
            hydra:
              job:
                env_set:
                  TORCH_LOGS: ${logs.${x}}
                  OMP_NUM_THREADS: ${threads.${x}}
                  PYTHONHASHSEED: ${seeds.${x}}
        """,
        torch=True,
    )
    output = app.run("x=a,b,c,d", start_method=start_method, n_jobs=2)
    reference = app.spawn([app.command()[0], "-c", "print(hash('text'))"], {"PYTHONHASHSEED": "7"}).wait().output
    threads = min(2, len(os.sched_getaffinity(0)))
    assert app.facts("seen") == [[40, 1, 0, None], [10, 1, 0, None], [40, threads, 0, None], [40, 1, 1, int(reference)]]
    assert ("is read at import" in output) == (start_method == "warm")


def test_one_fork_server_serves_all_batches_and_unread_variables(app, library):
    library("lib")
    app.file("own.py", "import os\nIMPORTED_BY = os.getpid()")
    app.write("note(lib=lib.IMPORTED_BY, own=own.IMPORTED_BY)", top="import lib, own")
    app.run("+x=range(4)", "+hydra.job.env_set.UNREAD=${x}", "hydra.sweeper.max_batch_size=2", nproc_per_node=2)
    assert len(app.notes()) == 8 and len(set(app.facts("lib"))) == 1
    assert app.facts("own") == app.facts("pid")


@pytest.mark.parametrize("how", ["by name", "from C"])
def test_a_variable_that_a_library_reads_gets_a_fork_server_for_each_value_that_repeats(app, library, how):
    native = compile_library(
        app,
        "libmode.so",
        """
        #include <stdlib.h>
        int mode = -1;
        __attribute__((constructor)) static void load(void) { if (getenv("LIB_MODE")) mode = atoi(getenv("LIB_MODE")); }
        """,
    )
    reads = {
        "by name": "MODE = int(os.environ.get('LIB_MODE', -1))",
        "from C": f"import ctypes\nMODE = ctypes.c_int.in_dll(ctypes.CDLL('{native}'), 'mode').value",
    }
    library("lib", reads[how])
    app.write("note(mode=lib.MODE, fork_server=lib.IMPORTED_BY)", top="import lib")
    output = app.run("+x=1,2,3,2,2,4,2", "+hydra.job.env_set.LIB_MODE=${x}", n_jobs=1)
    assert app.facts("mode") == [1, 2, 3, 2, 2, 4, 2]
    assert [note["fork_server"] != note["pid"] for note in app.notes()] == [
        True,
        False,
        False,
        False,
        True,
        False,
        True,
    ]
    assert app.facts("fork_server")[4] == app.facts("fork_server")[6]
    assert output.count("LIB_MODE differs between jobs") == 1


UNSAFE = {
    "reads RANK at import": "SEEN = os.environ.get('RANK')",
    "reads CUDA_VISIBLE_DEVICES at import": "SEEN = os.environ.get('CUDA_VISIBLE_DEVICES')",
    "starts a thread": "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()",
    "imports own": "import own",
    "reads the whole environment": "SEEN = os.environ.copy().get('RANK')",
    "seeds or draws from a global generator": "import random\nrandom.seed(0)",
    "draws random bytes": "import uuid\nID = uuid.uuid4()",
    "reads its process id or makes a temporary file": "import tempfile\nFOLDER = tempfile.mkdtemp()",
    "opens a file": "LOG = open('log', 'a')",
}


def test_libraries_that_are_unsafe_to_fork_are_imported_in_the_rank(app, library):
    library("safe")
    for number, code in enumerate(UNSAFE.values()):
        library(f"unsafe{number}", f"import safe\n{code}")
        library(f"user{number}", f"import unsafe{number}")
    app.file("own.py", "")
    names = ", ".join(app.preload)
    app.write(f"note(preloaded=[m.__name__ for m in ({names}) if m.IMPORTED_BY != os.getpid()])", top=f"import {names}")
    output = app.run(nproc_per_node=2)
    for number, reason in enumerate(UNSAFE):
        assert f"imports unsafe{number} itself, since it {reason}" in output
    assert app.facts("preloaded") == [["safe"]] * 2


def test_a_library_may_ask_whether_a_module_for_ranks_is_installed(app, library):
    library("curious", "import importlib.util\nFOUND = importlib.util.find_spec('own') is not None")
    app.file("own.py", "")
    app.write("return [curious.FOUND, curious.IMPORTED_BY != os.getpid()]", top="import curious, own").run()
    assert app.values() == [[True, True]]


@pytest.mark.matrix
def test_a_warm_rank_is_spared_torchs_late_imports_and_its_teardown(app):
    app.write(
        """
        import weakref
        model = torch.nn.Linear(1, 1)
        before = set(sys.modules)
        model(torch.ones(1)).backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        finalizers = [f for f in list(weakref.finalize._registry) if f.peek()[1].__module__ == "torch.library"]
        return [sorted(set(sys.modules) - before), sorted({finalizer.atexit for finalizer in finalizers})]
        """,
        torch=True,
    ).run()
    assert app.values() == [[[], [False]]]


def test_what_imports_put_into_the_environment_reaches_the_ranks(app, library):
    library("lib", "os.environ['FORCED'] = 'by lib'")
    app.write("pass", top="import lib\nnote(forced=os.environ['FORCED'])").run("+hydra.job.env_set.FORCED=by job")
    assert app.facts("forced") == ["by lib"] * 2


def test_a_script_that_sets_a_variable_above_its_imports_starts_cold(app, library):
    library("lib", "MODE = os.environ['LIB_MODE']")
    app.write("note(mode=lib.MODE)", top="os.environ['LIB_MODE'] = f'rank {RANK}'\nimport lib")
    assert "Starting cold: the script changes LIB_MODE" in app.run(nproc_per_node=2)
    assert app.facts("mode") == ["rank 0", "rank 1"]


@BOTH_PATHS
def test_a_jobs_pythonpath_and_the_interpreters_flags(app, start_method):
    for name in "ab":
        app.file(f"{name}/variant.py", f"NAME = {name!r}")
    app.write("import variant; note(seen=[variant.NAME, __debug__])")
    python, *rest = app.command("+x=a,b", "+hydra.job.env_set.PYTHONPATH=${x}", start_method=start_method)
    app.spawn([python, "-O", *rest]).wait()
    assert app.facts("seen") == [["a", False], ["b", False]]


@pytest.mark.matrix
def test_a_compiler_variable_that_the_task_sets_takes_effect(app):
    task = """
        os.environ["TORCHDYNAMO_SUPPRESS_ERRORS"] = "1"
        from torch._dynamo import config
        return config.suppress_errors
    """
    output = app.write(task, torch=True).run()
    assert app.values() == [True]
    assert "imports torch._dynamo itself, since it reads TORCHDYNAMO_SUPPRESS_ERRORS" in output
    assert "Warning" not in output


def test_a_task_that_sets_a_compiler_variable_by_a_computed_name_is_warned(app):
    app.write(
        """
        note(cache=os.environ.get("TORCHINDUCTOR_CACHE_DIR"))
        for name in ("TORCHDYNAMO_SUPPRESS_ERRORS", "UNREAD"):
            os.environ[name] = "1"
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
        """,
        torch=True,
    )
    output = app.run()
    assert "Warning: the task sets TORCHDYNAMO_SUPPRESS_ERRORS" in output
    assert output.count("Warning: the task sets") == 1
    assert app.facts("cache") == [None]


def test_a_librarys_own_generators(app, library):
    library("lib", "import random\nUNSEEDED, SEEDED = random.Random(), random.Random(1)")
    app.write("note(unseeded=lib.UNSEEDED.random(), seeded=lib.SEEDED.random())", top="import lib")
    app.run(nproc_per_node=2)
    assert [len(set(app.facts(name))) for name in ("unseeded", "seeded")] == [2, 1]


def test_preload_names_what_the_task_imports_late(app, library):
    library("early")
    library("late")
    app.write("import late; note(warm=[m.IMPORTED_BY != os.getpid() for m in (early, late)])", top="import early")
    for preload in ("auto", "[late]", "[auto,early]"):
        app.run(preload=preload)
    assert app.facts("warm") == [[False, False], [False, True], [True, False]]


def test_a_librarys_signal_handler_stays(app, library):
    library("lib", "import signal\ndef save(*_): pass\nsignal.signal(signal.SIGTERM, save)")
    app.write("return [lib.IMPORTED_BY != os.getpid(), signal.getsignal(signal.SIGTERM) is lib.save]", top="import lib")
    app.run()
    assert app.values() == [[True, True]]


def test_a_users_own_variables_need_no_further_fork_server(app):
    names = ("TAG", "SEED", "RUN_NAME", "BATCH_SIZE", "MODEL", "DEBUG", "DATA_DIR")
    app.write("import psutil; return psutil.Process().parent().ppid()", torch=True)
    assert "cold" not in app.run("+x=1,2", *(f"+hydra.job.env_set.{name}=v${{x}}" for name in names))
    first, second = app.values()
    assert first == second and first is not None


@pytest.mark.matrix
def test_dependencies_that_are_reached_through_links(app):
    (app.folder / "deps").mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if path.is_dir() and not path.name.endswith(".dist-info"):
            (app.folder / "deps" / path.name).symlink_to(path)
    app.write("return 'torch._dynamo' in sys.modules", torch=True)
    output = app.run(env={"PYTHONPATH": str(app.folder / "deps")})
    assert app.values() == [True]
    assert "cold" not in output and "itself" not in output


def test_a_fork_server_that_cannot_import_gives_way_to_a_cold_start(app, library):
    library("lib", "if open('/proc/self/comm').read().startswith('ddp-forkserver'): os._exit(7)")
    output = app.write("return 1", top="import lib").run("+x=1,2")
    assert output.count("Going on without warm start: the fork server exited with code 7") == 1
    assert app.values() == [1, 1]


DRIVER = """
    #include <stdio.h>
    #include <stdlib.h>
    #include <unistd.h>
    static int ready;
    int cuInit(unsigned flags) {
        FILE *calls = fopen(getenv("CUINIT_CALLS"), "a");
        fprintf(calls, "%d\\n", getpid());
        fclose(calls);
        ready = 1;
        return 0;
    }
    int cuDeviceGetCount(int *count) { *count = 0; return ready ? 0 : 3; }
    int start(void) { return cuInit(0); }
"""


@pytest.fixture
def cuinit_callers(app):
    """A stand-in for the CUDA driver that records who initialises it."""
    compile_library(app, "libcuda.so.1", DRIVER)
    calls = app.file("calls.txt", "")
    app.env.update(LD_LIBRARY_PATH=str(app.folder), CUINIT_CALLS=str(calls), CUDA_VISIBLE_DEVICES="0,1")
    return lambda: set(map(int, calls.read_text().split()))


TOUCH_CUDA = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"


@pytest.mark.matrix
def test_only_ranks_initialise_cuda(app, cuinit_callers):
    app.write(f"torch.cuda.is_available(); {TOUCH_CUDA}; note()", torch=True)
    assert "itself" not in app.run(nproc_per_node=2)
    assert cuinit_callers() == set(app.facts("pid"))


def test_a_script_and_a_library_may_touch_cuda_at_import(app, library, cuinit_callers):
    library("by_torch", "import torch; torch.cuda.is_available()")
    library("by_ctypes", TOUCH_CUDA)
    app.write("pass", top=f"import by_torch, by_ctypes\n{TOUCH_CUDA}\nnote()")
    assert "imports by_ctypes itself, since it uses CUDA" in app.run(nproc_per_node=2)
    # The script's own top level runs in the launcher too, as in any Hydra app. The fork server is not among them.
    assert cuinit_callers() == set(app.facts("pid"))
    assert app.facts("rank") == [-1, 0, 1]


def test_a_fork_server_in_which_compiled_code_initialised_cuda_is_not_used(app, library, cuinit_callers):
    library("lib", "import ctypes; ctypes.CDLL('libcuda.so.1').start()")
    app.write("return lib.IMPORTED_BY == os.getpid()", top="import lib")
    assert "since it initialises CUDA at import" in app.run()
    assert app.values() == [True]
