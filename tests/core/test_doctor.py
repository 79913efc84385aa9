"""`hydra-ddp doctor`, on a healthy machine and on broken ones."""

import re
import signal
import socket

import pytest

from harness import HYDRA_DDP, wait_until
from nvml import add_cards


def doctor(app, *, at_start="", **variables):
    """`at_start` runs first in every interpreter."""
    app.file("site-packages/sitecustomize.py", at_start)
    (app.folder / "home").mkdir()
    variables |= {"PYTHONPATH": "site-packages", "HOME": str(app.folder / "home")}
    return app.spawn([*HYDRA_DDP, "doctor"], variables)


def rows(run):
    return dict(re.findall(r"^  (\S.*?)  +(.*)", run.output, re.MULTILINE))


def assert_no_files(app):
    assert not [*app.tmp.iterdir(), *(app.folder / "home").iterdir(), *app.folder.glob("multirun")]


@pytest.mark.matrix
def test_a_healthy_machine(app):
    found = rows(doctor(app, PET_NNODES="2", SLURM_NTASKS="4").wait())
    assert (found["DDP on two ranks"], found["pruning"]) == ("ok, over gloo on the CPU", "ok")
    assert {found[name] for name in ("warm start", "stacks", "file checks", "memory figures")} == {"on"}
    assert found["hang watch"].startswith("on") and found["torch"].startswith("2.")
    assert_no_files(app)


@pytest.mark.parametrize("cards", [1, 3])
def test_cards_that_torch_cannot_use_an_extra_that_is_off_and_no_optuna(app, cards):
    add_cards(app, cards)
    found = rows(doctor(app, at_start="import sys; del sys.addaudithook; sys.modules['optuna'] = None").wait())
    assert (found["cards"], found["driver"]) == (f"{cards} x Test Card", "580.65")
    assert found["DDP on two ranks"].startswith("ok, over gloo on the CPU, since torch cannot use the cards: ")
    assert found["file checks"] == "off: AttributeError: module 'sys' has no attribute 'addaudithook'"
    assert found["pruning"] == "not tried: pip install optuna"


def test_a_failure_gives_code_1_and_its_report_without_secrets(app):
    at_start = """
        import os, socket
        from ddp_launcher import log_metrics
        def fail(*_, **__):
            facts = os.environ["HF_TOKEN"], os.environ["http_proxy"], os.environ["HOME"], socket.gethostname()
            raise OSError(" ".join(facts))
        __import__("ddp_launcher").log_metrics = fail
    """
    run = doctor(app, at_start=at_start, HF_TOKEN="hf_abcdef123", http_proxy="http://me:pw@127.0.0.1:9").wait(1)
    assert rows(run)["DDP on two ranks"].startswith("FAILED, with the status failed")
    assert "OSError: <HF_TOKEN> http://<login>@127.0.0.1:9 ~ <host>" in run.output
    assert not re.search(rf"hf_abcdef|\b{re.escape(socket.gethostname())}\b", run.output)
    assert_no_files(app)


def test_ctrl_c_leaves_nothing(app):
    run = doctor(app)
    wait_until(lambda: list(app.tmp.glob("*/sweep/0/facts.json")), "the job's start")
    run.process.send_signal(signal.SIGINT)
    assert "Traceback" not in run.wait(130).output
    assert_no_files(app)
