"""Writing a sweep's records directly, for sweeps that would be slow or hard to run."""

import json
import operator

from omegaconf import OmegaConf

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.report.table import render_jobs
from ddp_launcher.results.rows import SweepJobs, tabulate
from ddp_launcher.results.selection import View
from ddp_launcher.store.metrics import for_record
from ddp_launcher.store.record import JobRecord, TrialInfo, jobs_dir
from ddp_launcher.store.sweep_info import SweepInfo, write_info

START = 1e9


def job(*attempts, hosts=("host",), free_devices=(), n_jobs=None, **fields):
    """Each attempt is its start, its seconds, its status and its devices, and perhaps its launcher's start."""
    log = [
        {"started_at": START + start, "seconds": seconds, "status": status, "devices": list(devices)}
        | {"failure": "it broke" if status == "failed" else None, "hosts": list(hosts)}
        for start, seconds, status, devices, *_ in attempts
    ]
    launchers = [
        {"launched_at": START + sum(each[4:]), "free_devices": list(free_devices), "n_jobs": n_jobs}
        for each in attempts
    ]
    return {**log[-1], "attempts": len(log), "attempt_log": list(map(operator.or_, log, launchers)), **fields}


def write_sweep(sweep_dir, jobs, directions=(), metrics=(), **info):
    """Each job is a dict of its record's fields.

    It may also have `curves`, each metric's values from step 0, and `config`, which is saved as Hydra saves it.
    With `format=1` it is stored as an earlier release did: only with the fields given, and perhaps as `replaced`.
    """
    jobs_dir(sweep_dir).mkdir(parents=True)
    write_info(sweep_dir, SweepInfo(directions=list(directions), metrics=list(metrics), **info))
    for number, job in enumerate(jobs):
        usual = {
            "id": str(number),
            "job": number,
            "overrides": [],
            "fingerprint": "",
            "folder": str(number),
            "status": "done",
        }
        fields = {**usual, "attempts": 1, "started_at": 1e9 + number, "seconds": 1.0, **job}
        fields["status"] = JobStatus(fields["status"])
        if trial := fields.get("trial"):
            fields["trial"] = TrialInfo(**{"space": [], "params": {}, "first_job": fields["job"], **trial})
        if curves := fields.pop("curves", None):
            fields["metrics"] = {name: for_record(values[-1]) for name, values in curves.items()}
            steps = enumerate(zip(*curves.values(), strict=True))
            lines = [{"step": step, "_attempt": 1, **dict(zip(curves, values, strict=True))} for step, values in steps]
            (sweep_dir / fields["folder"]).mkdir()
            (sweep_dir / fields["folder"] / "metrics.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lines))
        if (config := fields.pop("config", None)) is not None:
            (sweep_dir / fields["folder"] / ".hydra").mkdir(parents=True)
            (sweep_dir / fields["folder"] / ".hydra/config.yaml").write_text(OmegaConf.to_yaml(config))
        if fields.get("format") == 1:
            stored = {"run": 1, "devices": [], "failure": None, **fields, "trial": trial}
            del stored["id"]
        else:
            stored = _with_log(JobRecord(**{"first_run": fields.get("run", 1), **fields})).as_json()
        (jobs_dir(sweep_dir) / f"{number}.json").write_text(json.dumps(stored))


def _with_log(record):
    if record.started_at is not None and record.attempts and not record.attempt_log:
        last = {name: getattr(record, name) for name in ("started_at", "seconds", "failure", "devices", "hosts")}
        record.attempt_log = [{"launched_at": None, "status": record.status.value, **last}]
    return record


def table_of(sweep_dir, *, is_live=False, **options):
    """The table of jobs, as `hydra-ddp status` prints it."""
    view = View(**options)
    return render_jobs(tabulate([SweepJobs.read(sweep_dir, is_live=is_live)], with_superseded=view.every_job), view)
