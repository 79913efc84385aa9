"""Writing a sweep's records directly, for sweeps that would be slow or hard to run."""

import json

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.store.metrics import for_record
from ddp_launcher.store.records import JobRecord, jobs_dir
from ddp_launcher.store.sweep_info import SweepInfo, write_info


def write_sweep(sweep_dir, jobs, directions=(), metrics=()):
    """Each job is a dict of its record's fields. It may also have `curves`: each metric's values, from step 0."""
    jobs_dir(sweep_dir).mkdir(parents=True)
    write_info(sweep_dir, SweepInfo(directions=list(directions), metrics=list(metrics)))
    for number, job in enumerate(jobs):
        usual = {"job": number, "overrides": [], "fingerprint": "", "folder": str(number), "status": "done"}
        fields = {**usual, "attempts": 1, "started_at": 1e9 + number, "seconds": 1.0, **job}
        fields["status"] = JobStatus(fields["status"])
        if curves := fields.pop("curves", None):
            fields["metrics"] = {name: for_record(values[-1]) for name, values in curves.items()}
            steps = enumerate(zip(*curves.values(), strict=True))
            lines = [{"step": step, "_attempt": 1, **dict(zip(curves, values, strict=True))} for step, values in steps]
            (sweep_dir / fields["folder"]).mkdir()
            (sweep_dir / fields["folder"] / "metrics.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lines))
        (jobs_dir(sweep_dir) / f"{number}.json").write_text(json.dumps(JobRecord(**fields).as_json()))
