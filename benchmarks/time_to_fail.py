"""For each deadlock in tests/hangs, the time from its start to the end of its job, under default settings."""

from statistics import median

from ddp_launcher.store.records import read_stored
from hangs.catalogue import DEADLOCKS, sweep_command
from measure import started

if __name__ == "__main__":
    command = sweep_command(DEADLOCKS, "hydra.sweep.dir=sweep", "timed=true")
    with started(command, code=1) as (process, folder):
        process.wait()
        seconds = []
        for record in read_stored(folder / "sweep").records:
            if not str(record.failure).startswith("deadlock"):
                raise SystemExit(f"{record.folder} is {record.status}: {record.failure}")
            began_at = (folder / "sweep" / record.folder / "hang_started").stat().st_mtime
            seconds.append(record.started_at + record.seconds - began_at)
            print(f"{record.folder}: {seconds[-1]:.0f} s")
    print(f"{len(seconds)} deadlocks: {median(seconds):.0f} s ({min(seconds):.0f} to {max(seconds):.0f})")
