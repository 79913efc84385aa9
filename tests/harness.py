"""Running a small Hydra app as its user would, and seeing what its ranks did."""

import contextlib
import functools
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from pathlib import Path

import psutil
import pytest

from ddp_launcher.store.records import read_stored

ROOT = Path(__file__).parent.parent
# Only a failing test waits this long. Beside the rest of CI on two cores, a start of Lightning can take minutes.
DEADLINE_S = int(os.environ.get("TEST_DEADLINE_S", 300))
HYDRA_DDP = [sys.executable, "-m", "ddp_launcher"]
BOTH_PATHS = pytest.mark.parametrize("start_method", ["warm", "spawn"])

# The top of every app. `note` saves facts for the test. `wait_for` waits until files exist in the test's folder. It
# gives up later than the test does, or a rank that nobody stops would end by itself and let the test pass.
PRELUDE = f"""\
import json, logging, os, signal, sys, time
from pathlib import Path
import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

HERE = Path({{here!r}})
RANK, JOB = int(os.environ.get("RANK", -1)), int(os.environ.get("DDP_JOB_NUM", -1))
ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", -1))
log = logging.getLogger(__name__)

def note(**facts):
    facts = dict(job=JOB, rank=RANK, attempt=ATTEMPT, pid=os.getpid(), time=time.time(), **facts)
    with open(HERE / "notes.jsonl", "a") as file:
        file.write(json.dumps(facts) + "\\n")

def wait_for(*names):
    deadline = time.monotonic() + {2 * DEADLINE_S}
    while not all((HERE / name).exists() for name in names):
        assert time.monotonic() < deadline, names
        time.sleep(0.01)

def touch(name):
    (HERE / name).touch()
"""
TORCH = "import torch\nimport torch.distributed as dist\n"


def wait_until(condition, what="the condition", timeout_s=DEADLINE_S):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Timed out waiting for {what}"
        time.sleep(0.02)
    return result


def has_gloo_recorder():
    import torch

    return hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json")


def settings(**values):
    return [f"hydra.launcher.{name}={value}" for name, value in values.items()]


def free_ports(count):
    """The first of some free ports in a row, from a range that only this test process uses."""
    ports, _lock = _claim_port_range()
    return next(base for base in ports[:-count:count] if all(map(is_free, range(base, base + count))))


@functools.cache
def _claim_port_range():
    """Test processes of several pytest runs may share the machine. A socket's name is each range's lock."""
    lock = socket.socket(socket.AF_UNIX)
    for start in range(22000, 29000, 250):
        with contextlib.suppress(OSError):
            lock.bind(f"\0hydra-ddp-launcher-test-ports-{start}")
            return range(start, start + 250), lock
    raise RuntimeError("Other test processes hold every range of ports")


def is_free(port):
    with socket.socket() as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            tcp.bind(("127.0.0.1", port))
            udp.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


class Run:
    def __init__(self, command, folder, env, **options):
        self._output = folder / f"output-{uuid.uuid4().hex[:6]}.txt"
        with self._output.open("wb") as file:
            options = {"stdout": file, "stderr": file, "stdin": subprocess.DEVNULL, "cwd": folder, **options}
            self.process = subprocess.Popen(list(map(str, command)), env=env, start_new_session=True, **options)

    @property
    def output(self):
        return self._output.read_text(errors="replace")

    def wait(self, code=0, timeout_s=DEADLINE_S):
        """Checks the exit code, unless `code` is None."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout_s)
        actual = self.process.returncode
        assert actual is not None and code in (None, actual), f"Exit code {actual}:\n{self.output[-8000:]}"
        return self

    def wait_for_output(self, text):
        wait_until(lambda: self.process.poll() is not None or text in self.output, repr(text))
        assert text in self.output, self.output


class App:
    def __init__(self, folder):
        self.folder = folder
        self.sweep_dir = folder / "sweep"
        self.script = folder / "app.py"
        self.preload = []
        self.mark = uuid.uuid4().hex
        # Beside the test's folder, whose long name would make the paths of multiprocessing's sockets too long.
        self.tmp = Path(tempfile.mkdtemp(dir=folder.parent))
        outside = re.compile(
            r"(PET|SLURM|OMPI|PMI|OMP|TORCHELASTIC|HYDRA|DDP)_.*|.*_VISIBLE_DEVICES|PYTHON(UNBUFFERED|DONTWRITEBYTECODE)"
        )
        self.env = {name: value for name, value in os.environ.items() if not outside.fullmatch(name)}
        self.env.update(TEST_MARK=self.mark, CUDA_VISIBLE_DEVICES="", TMPDIR=str(self.tmp))
        self.env.update(PYTHONWARNINGS="ignore:The version_base parameter")  # which Hydra 1.3 needs, and 1.4 warns of
        self.env.update(LSB_JOBID=self.mark)  # device locks are per allocation, so tests do not share theirs
        self.env.update(DDP_LAUNCHER_KEY=f"secret-{uuid.uuid4().hex}")
        # A library that cannot be loaded hides this machine's NVIDIA driver, which would refuse made-up devices.
        libraries = [str(self.file("no-driver/libnvidia-ml.so.1", "").parent), os.environ.get("LD_LIBRARY_PATH")]
        self.env.update(LD_LIBRARY_PATH=":".join(filter(None, libraries)))

    def file(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def library(self, name, code=""):
        """Installs and preloads a module that knows which process imported it."""
        self.env["PYTHONPATH"] = str(self.folder / "site-packages")
        self.file(f"site-packages/{name}.py", f"import os\nIMPORTED_BY = int(os.readlink('/proc/self'))\n{code}")
        self.preload.append(name)

    def write(self, task, *, top="", config="{}", guard="", after="", torch=False):
        self.file("config.yaml", config)
        self.script.write_text(
            PRELUDE.format(here=str(self.folder))
            + TORCH * torch
            + textwrap.dedent(top)
            + '\n\n@hydra.main(version_base="1.3", config_path=".", config_name="config")\ndef main(cfg):\n'
            + textwrap.indent(textwrap.dedent(task), "    ")
            + '\n\nif __name__ == "__main__":\n'
            + textwrap.indent(textwrap.dedent(guard), "    ")
            + "\n    main()\n"
            + textwrap.indent(textwrap.dedent(after), "    ")
        )
        return self

    def command(self, *overrides, launcher="ddp", **launcher_settings):
        chosen = [f"hydra/launcher={launcher}"] if launcher else []
        if self.preload:
            launcher_settings.setdefault("preload", f"[auto,{','.join(self.preload)}]")
        arguments = ["-m", *chosen, f"hydra.sweep.dir={self.sweep_dir}", *settings(**launcher_settings), *overrides]
        return [sys.executable, self.script, *arguments]

    def run_command(self, options, *overrides, **launcher_settings):
        """The same sweep under `hydra-ddp run`."""
        words = [f"hydra.sweep.dir={self.sweep_dir}", *settings(**launcher_settings), *overrides]
        return [*HYDRA_DDP, "run", *options.split(), self.script, *words]

    def spawn(self, command, env=None, **options):
        merged = {name: value for name, value in {**self.env, **(env or {})}.items() if value is not None}
        return Run(command, self.folder, merged, **options)

    def start(self, *overrides, env=None, **launcher_settings):
        return self.spawn(self.command(*overrides, **launcher_settings), env)

    def run(self, *overrides, code=0, env=None, **launcher_settings):
        return self.start(*overrides, env=env, **launcher_settings).wait(code).output

    def notes(self, *having):
        """The notes that have all of these facts, sorted by job, attempt and rank."""
        path = self.folder / "notes.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        notes = [note for note in map(json.loads, lines) if note.keys() >= set(having)]
        return sorted(notes, key=lambda note: (note["job"], note["attempt"], note["rank"]))

    def facts(self, name):
        return [note[name] for note in self.notes(name)]

    def wait_for_notes(self, count, *having):
        wait_until(lambda: len(self.notes(*having)) >= count, f"{count} notes")
        return self.notes(*having)

    def forget_notes(self):
        (self.folder / "notes.jsonl").unlink(missing_ok=True)

    def touch(self, name):
        (self.folder / name).touch()

    def records(self):
        """Without those that another job has run in place of."""
        records = read_stored(self.sweep_dir).records
        replaced = {earlier for record in records if record.attempts for earlier in record.replaces}
        return [record.as_json() for record in records if record.id not in replaced]

    def statuses(self):
        return [record["status"] for record in self.records()]

    def values(self):
        return [record["value"] for record in self.records()]

    def status(self, *options, code=0):
        return self.spawn([*HYDRA_DDP, "status", self.sweep_dir, *options]).wait(code).output

    def processes(self, name=None):
        """The living processes that this app has started."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self.mark and name in (None, process.name()):
                    found.append(process)
        return found

    def assert_nothing_left(self):
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not self.processes(), timeout_s=20)
        left = self.processes()
        described = list(map(repr, left))
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        assert not described, described


def most_at_once(app):
    """The most jobs that ran at one time, from the notes `begin` and `end` of each job's rank 0."""
    changes = sorted((note["time"], 1 if "begin" in note else -1) for note in app.notes() if note["rank"] == 0)
    return max(sum(step for _, step in changes[: index + 1]) for index in range(len(changes)))
