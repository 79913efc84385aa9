"""`hydra-ddp doctor`"""

import argparse
import os
import signal
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ddp_launcher.doctor import machine
from ddp_launcher.doctor.privacy import without_secrets
from ddp_launcher.doctor.sweep import run_sweep
from ddp_launcher.errors import LauncherError
from ddp_launcher.node.devices import find_devices
from ddp_launcher.system.process import STOP_SIGNALS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It uses the first two free GPUs. To choose others, set CUDA_VISIBLE_DEVICES."


def execute(arguments: argparse.Namespace) -> None:
    for signum in STOP_SIGNALS:  # so that the folder is removed
        signal.signal(signum, lambda signum, _: sys.exit(128 + signum))
    with tempfile.TemporaryDirectory(prefix="hydra-ddp-doctor-") as folder:
        print(_section("This machine", machine.versions() | machine.describe_cards()), flush=True)
        try:
            devices = find_devices(os.environ)
        except LauncherError:  # the sweep stops with the same error, which is shown below
            devices = ()
        findings = run_sweep(Path(folder), devices)
    for title, rows in (("Jobs", findings.checks), ("Extras", findings.extras)):
        print(_section(title, {name: without_secrets(text, os.environ, folder) for name, text in rows.items()}))
    if findings.trouble is not None:
        print(without_secrets(findings.trouble, os.environ, folder))
        sys.exit(1)
    print("The launcher works here.")


def _section(title: str, rows: Mapping[str, str]) -> str:
    return "".join([f"{title}\n", *(f"  {name:<20}{text}\n" for name, text in rows.items())])
