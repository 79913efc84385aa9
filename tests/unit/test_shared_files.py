"""Real file operations by several jobs, through each one's `FileWatch`, into the coordinator's `SharedFiles`."""

import contextlib
import fcntl
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from dataclasses import replace
from pathlib import Path

import filelock
import pytest

from ddp_launcher.coordinator.shared_files import SharedFiles, Suspicion, is_shared_on_purpose
from ddp_launcher.protocol.files import FileUse, FileUsed
from ddp_launcher.protocol.node import Stamp
from ddp_launcher.rank.watch import file_watch
from ddp_launcher.rank.watch.file_watch import FileWatch
from fake_sweep import make_job
from harness import wait_until

EVENTS = ("open", "os.rename", "os.remove", "fcntl.flock", "fcntl.lockf")
listening = []
sys.addaudithook(lambda event, arguments: listening and event in EVENTS and listening[0].on_event(event, arguments))


class Jobs:
    def __init__(self):
        self.files, self.watches, self.suspect, self.reasons, self.named = SharedFiles(), {}, [], [], []
        self.started_at = time.time() - 1

    @contextlib.contextmanager
    def __call__(self, job, *overrides, subdir=None, rank=0, doubted=()):
        by = replace(make_job(Path.cwd() / "sweep", overrides, job, subdir), doubted_files=dict(doubted))

        def send(used):
            assert isinstance(used, FileUsed), used
            if isinstance(finding := self.files.note(by, "node", used), Suspicion):
                self.suspect.append(job)
                self.reasons.append(finding.reason.replace(f"{os.getcwd()}/", ""))
            elif finding:
                self.named.append(finding.replace(f"{os.getcwd()}/", "").partition(". ")[0].rstrip("."))

        watch = FileWatch(Stamp(".", self.started_at), by.spec.output_dir, send)
        listening.append(self.watches.setdefault((job, rank), watch))
        try:
            yield
        finally:
            listening.clear()

    def exit(self):
        for watch in self.watches.values():
            watch.leave()


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Jobs()


def plainly(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def atomically(name, text):
    plainly(f"{name}.tmp", text)
    os.replace(f"{name}.tmp", name)


def under_lock(kind):
    def write(name, text):
        with kind(f"{name}.lock"):
            plainly(name, text)

    return write


def under_odd_lock(name, text):
    with open("mutex", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        plainly(name, text)


def by_appending(name, text):
    with open(name, "a") as file:
        file.write(text)


@pytest.mark.parametrize("write", [plainly, atomically])
def test_reading_back_a_replaced_file_makes_only_that_job_suspect(job, write):
    for num in (0, 1, 2):
        with job(num):
            write("a/b/best.pt", str(num))
            Path("a/b/best.pt").read_text()
    for num in (2, 0):
        with job(num):
            Path("a/../a/b/best.pt").read_text()
    assert (job.suspect, job.named) == ([0], ["Jobs 0 and 1 both write a/b/best.pt"])
    assert job.reasons == ["has written a/b/best.pt, and read it back after job 2 had replaced it"]


def test_a_job_is_told_once_for_each_path(job):
    for epoch in range(3):
        for name in ("best.pt", "last.pt"):
            for num in (0, 1):
                with job(num):
                    plainly(name, f"{num} {epoch}")
            for rank in (0, 1):
                with job(0, rank=rank):
                    Path(name).read_text()
    assert (job.suspect, len(job.named)) == ([0, 0], 2)


@pytest.mark.parametrize("write", [plainly, atomically])
def test_a_lost_file_is_named_even_if_nobody_reads_it(job, write):
    for num in (0, 1):
        with job(num):
            write("best.pt", str(num))
            write("vocabulary", "equal")
    job.exit()
    assert (job.suspect, job.named) == ([], ["Jobs 0 and 1 both write best.pt"])


def test_equal_contents_draw_no_word_while_a_second_rank_finds_them_half_written(job):
    plainly("vocabulary", "of an earlier sweep")
    for num in (0, 1):
        with contextlib.ExitStack() as files:
            for rank in (0, 1):
                with job(num, rank=rank):
                    file = files.enter_context(open("vocabulary", "w"))
            file.write("equal")
    with job(0):
        Path("vocabulary").read_text()
    job.exit()
    assert (job.suspect, job.named) == ([], [])


def test_a_file_that_was_equal_once_is_still_compared(job):
    for texts in (("initial", "initial"), ("of job 0", "of job 1")):
        assert not job.suspect
        for num in (0, 1):
            with job(num):
                plainly("best.pt", texts[num])
        with job(0):
            Path("best.pt").read_text()
    assert job.suspect == [0]


@pytest.mark.parametrize(
    "write, is_hashed_whole, differs, is_suspect",
    [
        (plainly, True, False, False),
        (plainly, True, True, True),
        (atomically, True, True, True),
        (plainly, False, True, True),
        (atomically, False, False, False),
    ],
)
def test_large_files_that_differ_in_one_byte(job, monkeypatch, write, is_hashed_whole, differs, is_suspect):
    if not is_hashed_whole:
        monkeypatch.setattr(file_watch, "_MOST_BYTES", 1 << 20)
    for num in (0, 1):
        with job(num):
            write("weights", "0" * 30_000 + str(num * differs) + "0" * 4_000_000)
    with job(0):
        Path("weights").read_text()
    assert job.suspect == [0] * is_suspect


def test_a_large_file_in_the_jobs_own_folder_is_hardly_read(job, monkeypatch):
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda fd, size, start: sizes.append(size) or pread(fd, size, start))
    with job(0):
        for write in (plainly, plainly, atomically):
            write("sweep/0/weights", "0" * (8 << 20))
            Path("sweep/0/weights").read_text()
    job.exit()
    assert 0 < sum(sizes) < 2 << 20


def save_as_torch_does(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(f"{name}.tmp", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(content))
    os.replace(f"{name}.tmp", name)


CHECKPOINT = {"optimizer": {"state": {}, "param_groups": []}}


@pytest.mark.parametrize(
    "name, content, of_writer, of_reader, subdir, is_suspect",
    [
        ("last.pt", CHECKPOINT, "lr=1", "lr=2", None, True),
        ("last.pt", CHECKPOINT, "path=last.pt", "path=last.pt", None, True),
        ("sweep/all/last.pt", CHECKPOINT, "lr=1", "lr=2", "all", True),
        ("ckpt/0/last.pt", CHECKPOINT, "lr=1", "lr=2", None, True),
        ("sweep/1/last.pt", CHECKPOINT, "lr=1", "lr=2", None, True),
        ("last.pt", CHECKPOINT, "save=a_last.pt", "save=b_last.pt", None, True),
        ("sweep/0/last.pt", CHECKPOINT, "stage=train", "stage=test", None, False),
        ("last.pt", CHECKPOINT, "save=last.pt", "load=last.pt", None, False),
        ("tokens.pt", [1, 2, 3], "lr=1", "lr=2", None, False),
    ],
)
def test_a_job_is_suspect_if_it_loads_another_jobs_checkpoint_unasked(
    job, name, content, of_writer, of_reader, subdir, is_suspect
):
    with job(0, of_writer, subdir=subdir):
        save_as_torch_does(name, content)
        Path(name).read_bytes()
    with job(1, of_reader, subdir=subdir):
        Path(name).read_bytes()
    assert job.suspect == [1] * is_suspect


def test_a_jobs_own_folder_is_known_through_a_link(job):
    os.mkdir("scratch")
    os.symlink("scratch", "sweep")
    with job(0):
        save_as_torch_does("sweep/0/last.pt", CHECKPOINT)
    with job(1):
        Path("scratch/0/last.pt").read_bytes()
    assert (job.suspect, job.named) == ([], [])


@pytest.mark.parametrize("writes_first", [False, True])
def test_a_job_that_runs_again_is_suspect_again_if_it_still_reads_the_file(job, writes_first):
    plainly("last.pt", "of an earlier run")
    job.started_at = time.time()
    with job(0):
        Path("last.pt").read_text()
    with job(1, doubted={os.path.realpath("last.pt"): "has loaded it"}):
        if writes_first:
            plainly("last.pt", "its own")
        Path("last.pt").read_text()
    assert job.reasons == ([] if writes_first else ["has loaded it"])


def test_a_file_that_one_job_writes_and_another_reads_is_named(job):
    plainly("input", "from before the sweep")
    for num in (0, 1):
        with job(num):
            Path("input").read_text()
    assert not job.named
    with job(2):
        plainly("output", "new")
    os.symlink("output", "link")
    with job(3):
        Path("link").read_text()
    assert job.named == ["Job 3 reads output, which job 2 has written"]
    assert not job.suspect


@pytest.mark.parametrize(
    "write, name, differs",
    [
        (plainly, "tokens.bin", False),
        (atomically, "tokens.bin", False),
        (atomically, ".library/state", True),
        (plainly, "scratch/inductor/ab/kernel.best_config", True),
        (atomically, "scratch/inductor/ab/kernel.best_config", True),
        (atomically, "cache/tokens.bin", True),
        (under_lock(filelock.FileLock), "tokens.bin", True),
        (under_lock(filelock.SoftFileLock), "tokens.bin", True),
        (under_odd_lock, "tokens.bin", True),
        (by_appending, "results.csv", True),
        (plainly, "hub/models--org--name/refs/main", False),
    ],
)
def test_caches_and_logs_draw_no_word(job, monkeypatch, write, name, differs):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "scratch/inductor")
    for num in (0, 1):
        with job(num):
            write(name, str(num * differs))
    for num in (0, 1):
        with job(num):
            Path(name).read_text()
    job.exit()
    assert (job.suspect, job.named) == ([], [])


def test_a_project_within_a_cache_folder_is_no_cache(job, monkeypatch):
    os.makedirs(".cache/project/run")
    monkeypatch.setenv("TRITON_CACHE_DIR", os.path.abspath(".cache"))
    monkeypatch.chdir(".cache/project/run")
    for num in (0, 1):
        with job(num):
            atomically("../best.pt", str(num))
    with job(0):
        Path("../best.pt").read_text()
    assert job.suspect == [0]


def test_the_check_releases_no_lock_of_the_ranks(job):
    try_lock = "import fcntl; fcntl.lockf(open('table', 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    with job(0), open("table", "a") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        with open("table"):
            assert b"BlockingIOError" in subprocess.run([sys.executable, "-c", try_lock], capture_output=True).stderr


def test_a_loggers_numbered_folder_is_named_even_if_the_files_in_it_differ(job):
    for num, version in enumerate((0, 0, 1)):
        with job(num):
            plainly(f"logs/version_{version}/events{num}", "")
            plainly(f"models/{num}.pt", "")
    assert job.named == ["Jobs 0 and 1 both write logs/version_0"]


@pytest.mark.parametrize("kind", [filelock.FileLock, filelock.SoftFileLock])
def test_a_lock_of_each_jobs_own_makes_no_cache(job, kind):
    for num in (0, 1):
        with job(num), kind(f"run{num}.lock"):
            plainly("best.pt", str(num))
    with job(0):
        Path("best.pt").read_text()
    assert job.suspect == [0]


def test_a_cache_that_one_job_fills_under_a_lock_draws_no_word_from_its_readers(job):
    plainly("tokens.bin", "outdated")
    for num in (0, 1, 2):
        with job(num):
            Path("tokens.bin").read_text()
            if num == 1:
                under_odd_lock("tokens.bin", "new")
    assert (job.suspect, job.named) == ([], [])


def test_a_lock_covers_no_write_after_its_release(job):
    for num in (0, 1):
        with job(num):
            under_odd_lock("tokens.bin", "")
            under_lock(filelock.SoftFileLock)("vocabulary", "")
            atomically("model", str(num))
    assert job.named == ["Jobs 0 and 1 both write model"]


def test_scratch_files_and_devices_draw_no_word(job):
    for num in (0, 1):
        with job(num), tempfile.NamedTemporaryFile(dir="."), open(os.devnull, "w"):
            plainly("scratch/part", "")
            Path("scratch/part").read_text()
            shutil.rmtree("scratch")
            plainly("building/part", "")
            os.rename("building", f"built{num}")
    assert (job.suspect, job.named) == ([], [])


def test_a_large_data_set_hides_no_read_back_and_many_shared_files_do_not_flood_the_log(job):
    for index in range(1100):
        plainly(f"data/{index}", "")
    job.started_at = os.stat("data/1099").st_ctime + 1e-6
    wait_until(lambda: Path("clock").touch() or os.stat("clock").st_ctime > job.started_at)
    for num in (0, 1):
        with job(num):
            for index in range(20):
                plainly(f"model{index}", str(num))
    with job(0):
        for index in range(1100):
            Path(f"data/{index}").read_text()
        Path("model19").read_text()
    job.exit()
    assert (job.suspect, len(job.named)) == ([0], 10)


def test_equal_paths_on_two_nodes_own_disks_are_two_files():
    jobs = [make_job(Path(), [], num) for num in (0, 1)]
    for is_shared in (False, True):
        files, written = SharedFiles(), FileUsed(FileUse.WRITE, "/scratch/best.pt", is_shared)
        assert [bool(files.note(job, f"node{job.num}", written)) for job in jobs] == [False, is_shared]


@pytest.mark.parametrize(
    "path, matching, other",
    [
        ("base.pt", ["base.pt", "./base.pt", "../project [1]/base.pt", "*.pt", "**/base.pt"], ["base", "", "**/e.pt"]),
        ("base.pt", ["{cwd}/base.pt", "{cwd}", "~/*/base.pt", "~/project [1]/base.pt"], ["~/base.pt"]),
        ("cache/a/b.csv", ["cache", "cache/", "cache/**", "cache/*", "*.csv", "cache/**/b.csv"], ["b.csv", "cach"]),
        ("runs/size=[1,2]/x", ["runs/size=[1,2]/x", "{cwd}/runs/size=[1,2]", "runs/*/x"], ["runs/*/y"]),
        ("linked/a/b.csv", ["linked", "linked/a/b.csv", "linked/**", "linked/*.csv", "link*", "~/disk"], ["disk"]),
        ("../elsewhere/cache/x", ["../elsewhere/cache"], ["cache", "cache/*", "."]),
    ],
)
def test_patterns_as_people_type_them(tmp_path, monkeypatch, path, matching, other):
    (cwd := tmp_path / "project [1]").mkdir()
    (tmp_path / "disk").mkdir()
    (cwd / "linked").symlink_to(tmp_path / "disk")
    monkeypatch.chdir(cwd)
    monkeypatch.setenv("HOME", str(tmp_path))
    real = os.path.realpath(path)
    assert [typed for typed in matching + other if is_shared_on_purpose(real, [typed.format(cwd=cwd)])] == matching


def test_a_file_that_is_shared_on_purpose_draws_no_word(job):
    job.files = SharedFiles(["board.csv"])
    for name in ("board.csv", "best.pt"):
        for num in (0, 1):
            with job(num):
                plainly(name, str(num))
        with job(0):
            Path(name).read_text()
    job.exit()
    assert (job.suspect, job.named) == ([0], ["Jobs 0 and 1 both write best.pt"])
