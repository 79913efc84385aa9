"""GPUs for an app's machine: the real pynvml loads nvml.c in place of NVIDIA's library. It needs a C compiler."""

import subprocess
import uuid
from pathlib import Path

# For the top of an app: what CUDA does when a process makes a context on one of the cards that it sees.
USE_CARD = """
def use_card(mb=500):
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    Path(os.environ["TEST_NVML"], card, "pids", str(os.getpid())).write_text(str(mb))
"""


def add_cards(app, count, total_mb=10_000):
    """Returns the machine's folder, which nvml.c describes."""
    for number in range(count):
        app.file(f"cards/{number}/uuid", f"GPU-{uuid.uuid4()}")  # locks go by it, so tests do not share theirs
        app.file(f"cards/{number}/busy_percent", "20")
        (app.folder / f"cards/{number}/pids").mkdir()
        if total_mb:
            app.file(f"cards/{number}/total_mb", str(total_mb))
    machine = app.folder / "cards"
    source = Path(__file__).with_name("nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", machine / "libnvidia-ml.so.1", source], check=True)
    app.env.update(TEST_NVML=str(machine), LD_LIBRARY_PATH=f"{machine}:{app.env['LD_LIBRARY_PATH']}")
    del app.env["CUDA_VISIBLE_DEVICES"]
    return machine
