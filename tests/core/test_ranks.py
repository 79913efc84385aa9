"""Scripts that run under torchrun run here. Each case is a job, so that one sweep's start serves many."""

import gzip
import os
import sys
import zipfile

import hydra.utils
import pytest

from harness import BOTH_PATHS, free_ports

GROUPS = """
    import psutil
    ADDRESS = os.environ.get("MASTER_ADDR"), int(os.environ.get("MASTER_PORT", 0))

    def total():
        value = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(value)
        return value.item()

    def plain(cfg):
        dist.init_process_group("gloo")
        return total()

    def twice(cfg):
        for _ in range(5):
            result = plain(cfg)
            dist.destroy_process_group()
        return result

    def own_port(cfg):
        os.environ["MASTER_PORT"] = str(cfg.port)
        return twice(cfg)

    def own_store(cfg):
        store = dist.TCPStore(*ADDRESS, 2, RANK == 0)
        dist.init_process_group("gloo", store=store, rank=RANK, world_size=2)
        return total()

    def store_beside_group(cfg):
        dist.init_process_group("gloo")
        return read_after_rank_0_has_left(dist.TCPStore(*ADDRESS, is_master=RANK == 0))

    def clients_only(cfg):
        return read_after_rank_0_has_left(dist.TCPStore(host_name=ADDRESS[0], port=ADDRESS[1]))

    def read_after_rank_0_has_left(store):
        if RANK == 0:
            store.set("key", "3")
            touch(f"left{JOB}")
            return 3
        wait_for(f"left{JOB}")
        time.sleep(0.2)
        return int(store.get("key"))

    def loopback_only(cfg):
        result = plain(cfg)
        sockets = psutil.Process().connections() if psutil.version_info < (6,) else psutil.Process().net_connections()
        assert sockets and {s.laddr.ip.removeprefix("::ffff:") for s in sockets} == {"127.0.0.1"}, sockets
        dist.barrier()
        return result

    def child(rank):
        dist.init_process_group("gloo", rank=rank, world_size=2)
        note(total=total())
        dist.destroy_process_group()
"""


@BOTH_PATHS
@pytest.mark.matrix
def test_ways_to_form_a_group(app, start_method):
    cases = ["plain", "twice", "own_port", "own_store", "store_beside_group", "clients_only", "loopback_only"]
    cases = cases if start_method == "warm" else ["twice"]
    app.write("note(total=globals()[cfg.case](cfg))", top=GROUPS, torch=True)
    output = app.run(f"+case={','.join(cases)}", f"+port={free_ports(1)}", nproc_per_node=2, start_method=start_method)
    assert app.facts("total") == [3] * 2 * len(cases)
    assert "[c10d]" not in output


def test_one_rank_may_spawn_its_own_on_the_inherited_port(app):
    app.write("torch.multiprocessing.start_processes(child, nprocs=2, start_method=cfg.how)", top=GROUPS, torch=True)
    app.run("+how=spawn,fork")
    assert app.facts("total") == [3] * 4


def test_init_process_group_setting_and_its_hints(app):
    app.write(
        """
        if cfg.call:
            dist.init_process_group("gloo")
        return [dist.get_backend(), total()]
        """,
        top=GROUPS,
        config="{ready: false, call: false}",
        torch=True,
    )
    app.run("ready=true,false", "call=false,true", nproc_per_node=2, init_process_group="${ready}", code=1)
    assert app.values() == [["gloo", 3], None, None, ["gloo", 3]]
    assert "init_process_group=true has formed the group already" in (app.sweep_dir / "1/failure.txt").read_text()
    assert "set hydra.launcher.init_process_group=true" in (app.sweep_dir / "2/failure.txt").read_text()


def test_ranks_that_form_no_group_draw_one_warning(app):
    assert app.write("pass").run("+x=1,2", nproc_per_node=2).count("process group") == 1


def test_ranks_are_fresh_and_draw_different_numbers(app):
    app.write(
        """
        SERVED.append(JOB)
        note(served=len(SERVED), draws=[random.random(), numpy.random.rand(), torch.rand(1, dtype=float).item()])
        """,
        top="import random, numpy, numpy.random\nSERVED = []",
        torch=True,
    ).run("+x=range(3)", nproc_per_node=2)
    assert app.facts("served") == [1] * 6
    assert len(set(app.facts("pid"))) == 6
    assert len({draw for draws in app.facts("draws") for draw in draws}) == 18


def test_data_loader_workers_and_checkpoints_of_the_scripts_classes(app):
    app.write(
        """
        if cfg.how == "load":
            with open(HERE / "saved.pt", "rb") as file:
                return note(loaded=type(torch.load(file, weights_only=False)) is Squares)
        loader = torch.utils.data.DataLoader(Squares(), num_workers=1, multiprocessing_context=cfg.how)
        torch.save(Squares(), HERE / "saved.pt")
        return [int(item) for item in loader]
        """,
        top="""
            class Squares(torch.utils.data.Dataset):
                def __len__(self): return 3
                def __getitem__(self, index): return index ** 2
        """,
        torch=True,
    )
    app.run("+how=fork,spawn,forkserver", n_jobs=1)
    assert app.values() == [[0, 1, 4]] * 3
    assert b"__main__\nSquares" in (app.folder / "saved.pt").read_bytes()
    app.spawn([sys.executable, app.script, "+how=load"]).wait()
    assert app.facts("loaded") == [True]


@BOTH_PATHS
@pytest.mark.matrix
def test_a_rank_ends_as_a_python_program_does(app, start_method):
    app.write(
        """
        import atexit, ctypes, gzip, threading, zipfile
        global archive
        atexit.register(print, "from atexit")
        threading.Timer(0.1, print, ["from a thread"]).start()
        archive = zipfile.ZipFile(HERE / "open.zip", "w")
        archive.writestr("name", "text")
        class InCycle: file = gzip.open(HERE / "open.gz", "wb")
        InCycle.file.write(b"text")
        sys.left_open = open(HERE / "open.txt", "w")
        sys.left_open.write("buffered")
        ctypes.CDLL(None).printf(b"from C")
        sys.stderr.write("no newline")
        """
    )
    output = app.run(start_method=start_method)
    for text in ("from atexit", "from a thread", "from C", "no newline"):
        assert f"[job 0 rank 0] {text}\n" in output
    assert zipfile.ZipFile(app.folder / "open.zip").read("name") == b"text"
    assert gzip.decompress((app.folder / "open.gz").read_bytes()) == b"text"
    assert (app.folder / "open.txt").read_text() == "buffered"


def test_a_child_that_the_task_forks_does_not_speak_for_it(app):
    app.write("if (pid := os.fork()) == 0: sys.exit(4)\nreturn os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])").run()
    assert app.values() == [4]


def test_a_child_that_outlives_its_job_is_stopped_and_named_in_the_log(app):
    output = app.write("if JOB == 1 and os.fork() == 0: wait_for('never')").run("+x=0,1")
    assert output.count("left a child process running") == output.count("Job 1 left a child") == 1


def test_every_rank_leaves_the_launchers_group_and_groups_outlive_their_destruction(app):
    """Keeping the groups avoids gloo's deadlock at exit. tests/soak runs 200 such jobs under load."""
    app.write(
        """
        import atexit, gc, weakref
        groups = [weakref.ref(dist.group.WORLD), weakref.ref(dist.new_group())]
        def look():
            gc.collect()
            note(inside=dist.is_initialized(), alive=[group() is not None for group in groups])
        atexit.register(look)
        """,
        torch=True,
    )
    assert "process group" not in app.run(nproc_per_node=2, init_process_group=True)
    assert (app.facts("inside"), app.facts("alive")) == ([False] * 2, [[True, True]] * 2)


@pytest.mark.skipif(not hasattr(hydra.utils, "execution_whitelist"), reason="needs Hydra 1.4")
def test_hydras_execution_whitelist_holds_on_every_rank(app):
    app.write(
        """
        note(allowed=hydra.utils.instantiate({"_target_": "fractions.Fraction"}) == 0)
        try:
            hydra.utils.instantiate({"_target_": "decimal.Decimal"})
        except hydra.errors.InstantiationException:
            note(refused=True)
        """
    )
    app.script.write_text(app.script.read_text().replace('version_base="1.3"', 'execution_whitelist="fractions.*"'))
    app.run(nproc_per_node=2)
    assert app.facts("allowed") == app.facts("refused") == [True, True]


def test_hooks_and_atexit_see_how_a_rank_ends(app):
    top = """
        import atexit
        plain_exit, seen = sys.exit, []
        sys.exit = lambda code: (seen.append(code), plain_exit(code))
        sys.excepthook = lambda kind, *_: seen.append(kind.__name__)
        JOB < 0 or atexit.register(lambda: note(seen=seen))
        assert JOB != 3
    """
    app.write("JOB == 1 and sys.exit(3); raise KeyError", top=top, config="full: {a: 0, b: 0, c: 1, d: 0}")
    app.run("+x=a,b,c,d", "+hydra.job.env_set.HYDRA_FULL_ERROR='${full.${x}}'", code=1)
    assert app.facts("seen") == [[1], [3], ["KeyError"], ["AssertionError"]]


def test_the_store_lasts_until_the_last_rank_has_ended(app):
    app.write(
        """
        import atexit, psutil
        dist.init_process_group("gloo")
        store = dist.TCPStore(*ADDRESS)
        dist.barrier()
        def is_cut_off():
            return len(psutil.Process().net_connections()) < count
        def use_store_once_rank_0_has_hung_up():
            while not is_cut_off(): time.sleep(0.05)
            store.set("key", "value")
            note(read=store.get("key").decode())
        if RANK:
            count = len(psutil.Process().net_connections())
            atexit.register(use_store_once_rank_0_has_hung_up)
        """,
        top=GROUPS,
        torch=True,
    ).run(nproc_per_node=2)
    assert app.facts("read") == ["value"]


def test_shared_memory_is_freed_however_a_rank_ends(app):
    app.write(
        """
        torch.multiprocessing.set_sharing_strategy("file_system")
        sys.held = torch.zeros(10).share_memory_()
        note(files=[line.split()[-1] for line in open("/proc/self/maps") if "/dev/shm/torch_" in line])
        if JOB == 1: raise ValueError
        if JOB == 2: wait_for("never")
        """,
        config="limit: 1",
        torch=True,
    ).run("limit=100,101,5", n_jobs=3, timeout_s="${limit}", code=1)
    files = [name for names in app.facts("files") for name in names]
    assert app.statuses() == ["done", "failed", "failed"]
    assert len(files) == 3 and not any(map(os.path.exists, files))


def test_ranks_that_form_a_group_and_train_alone_draw_one_warning(app):
    app.write(
        """
        dist.init_process_group("gloo")
        model = torch.nn.Linear(1, 1)
        if cfg.wrap:
            model = torch.nn.parallel.DistributedDataParallel(model)
        torch.optim.AdamW(model.parameters())
        note()
        """,
        torch=True,
    )
    output = app.run("+wrap=true,false,false", nproc_per_node=2, n_jobs=1)
    assert output.count("did not train in it") == 1
    assert output.index("did not train in it") > output.index("Job 1 (+wrap=False) started")


def test_libraries_find_the_default_signal_handlers(app):
    app.write(
        """
        os.kill(os.getpid(), signal.SIGUSR1)
        return [signal.getsignal(each) == signal.SIG_DFL for each in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM)]
        """
    ).run()
    assert app.values() == [[True] * 3]
