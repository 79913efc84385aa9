"""Real file operations by several jobs, through each one's `FileWatch`, into the coordinator's `SharedFiles`."""

import contextlib
import fcntl
import os
import pickle
import shutil
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import filelock
import pytest

from ddp_launcher.coordinator.failure import Failure
from ddp_launcher.coordinator.shared_files import SharedFiles
from ddp_launcher.protocol.files import FileUse, FileUsed
from ddp_launcher.protocol.node import Stamp
from ddp_launcher.rank.file_watch import FileWatch
from fake_sweep import make_job

EVENTS = ("open", "os.rename", "os.remove", "fcntl.flock", "fcntl.lockf")
listening = []
sys.addaudithook(lambda event, arguments: listening and event in EVENTS and listening[0].on_event(event, arguments))


class Jobs:
    def __init__(self):
        self.files, self.watches, self.failed, self.named = SharedFiles(), {}, [], []

    @contextlib.contextmanager
    def __call__(self, job, *overrides, subdir=None):
        def send(used):
            by = make_job(Path.cwd() / "sweep", overrides, job, subdir)
            if isinstance(finding := self.files.note(by, "node", used), Failure):
                self.failed.append(job)
            elif finding:
                self.named.append(finding.replace(f"{os.getcwd()}/", "").partition(". ")[0].rstrip("."))

        listening.append(self.watches.setdefault(job, FileWatch(Stamp(".", time.time() - 1), send)))
        try:
            yield
        finally:
            listening.clear()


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
def test_reading_back_a_replaced_file_fails_only_that_job(job, write):
    for num in (0, 1, 2):
        with job(num):
            write("a/b/best.pt", str(num))
            Path("a/b/best.pt").read_text()
    for num in (2, 0):
        with job(num):
            Path("a/../a/b/best.pt").read_text()
    assert (job.failed, job.named) == ([0], ["Jobs 0 and 1 both write a/b/best.pt"])


def save_as_torch_does(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(f"{name}.tmp", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(content))
    os.replace(f"{name}.tmp", name)


CHECKPOINT = {"optimizer": {"state": {}, "param_groups": []}}


@pytest.mark.parametrize(
    "name, content, of_writer, of_reader, subdir, fails",
    [
        ("last.pt", CHECKPOINT, "lr=1", "lr=2", None, True),
        ("last.pt", CHECKPOINT, "path=last.pt", "path=last.pt", None, True),
        ("sweep/all/last.pt", CHECKPOINT, "lr=1", "lr=2", "all", True),
        ("sweep/0/last.pt", CHECKPOINT, "stage=train", "stage=test", None, False),
        ("last.pt", CHECKPOINT, "save=last.pt", "load=last.pt", None, False),
        ("tokens.pt", [1, 2, 3], "lr=1", "lr=2", None, False),
    ],
)
def test_a_job_fails_if_it_loads_another_jobs_checkpoint_unasked(
    job, name, content, of_writer, of_reader, subdir, fails
):
    with job(0, of_writer, subdir=subdir):
        save_as_torch_does(name, content)
        Path(name).read_bytes()
    with job(1, of_reader, subdir=subdir):
        Path(name).read_bytes()
    assert job.failed == [1] * fails


def test_a_file_that_one_job_writes_and_another_reads_is_named_in_either_order(job):
    plainly("input", "from before the sweep")
    for num in (0, 1):
        with job(num):
            Path("input").read_text()
    assert not job.named
    with job(2):
        plainly("input", "changed")
        plainly("output", "new")
    os.symlink("output", "link")
    with job(3):
        Path("link").read_text()
    assert job.named == ["Job 2 writes input, which job 1 has read", "Job 3 reads output, which job 2 has written"]
    assert not job.failed


@pytest.mark.parametrize(
    "write, name, differs",
    [
        (atomically, "tokens.bin", False),
        (atomically, "cache/tokens.bin", True),
        (under_lock(filelock.FileLock), "tokens.bin", True),
        (under_lock(filelock.SoftFileLock), "tokens.bin", True),
        (under_odd_lock, "tokens.bin", True),
        (by_appending, "results.csv", True),
        (plainly, "hub/models--org--name/refs/main", False),
    ],
)
def test_caches_and_logs_draw_no_word(job, write, name, differs):
    for num in (0, 1):
        with job(num):
            write(name, str(num * differs))
    for num in (0, 1, 2):
        with job(num):
            Path(name).read_text()
    assert (job.failed, job.named) == ([], [])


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
    assert (job.failed, job.named) == ([0], ["Jobs 0 and 1 both write best.pt"])


def test_a_cache_that_one_job_fills_under_a_lock_draws_no_word_from_its_readers(job):
    plainly("tokens.bin", "outdated")
    for num in (0, 1, 2):
        with job(num):
            Path("tokens.bin").read_text()
            if num == 1:
                under_odd_lock("tokens.bin", "new")
    assert (job.failed, job.named) == ([], [])


def test_a_lock_covers_no_write_after_its_release(job):
    for num in (0, 1):
        with job(num):
            under_odd_lock("tokens.bin", "")
            under_lock(filelock.SoftFileLock)("vocabulary", "")
            plainly("model", "")
    assert job.named == ["Jobs 0 and 1 both write model"]


def test_scratch_files_and_devices_draw_no_word(job):
    for num in (0, 1):
        with job(num), tempfile.NamedTemporaryFile(dir="."), open(os.devnull, "w"):
            plainly("scratch/part", "")
            Path("scratch/part").read_text()
            shutil.rmtree("scratch")
            plainly("building/part", "")
            os.rename("building", f"built{num}")
    assert (job.failed, job.named) == ([], [])


def test_a_large_data_set_hides_no_read_back_and_many_shared_files_do_not_flood_the_log(job):
    for index in range(1100):
        plainly(f"data/{index}", "")
        os.utime(f"data/{index}", (0, 0))
    for num in (0, 1):
        with job(num):
            for index in range(20):
                plainly(f"model{index}", "")
    with job(0):
        for index in range(1100):
            Path(f"data/{index}").read_text()
        Path("model19").read_text()
    assert (job.failed, len(job.named)) == ([0], 10)


def test_equal_paths_on_two_nodes_own_disks_are_two_files():
    jobs = [make_job(Path(), [], num) for num in (0, 1)]
    for is_shared in (False, True):
        files, written = SharedFiles(), FileUsed(FileUse.WRITE, "/scratch/best.pt", is_shared)
        assert [bool(files.note(job, f"node{job.num}", written)) for job in jobs] == [False, is_shared]
