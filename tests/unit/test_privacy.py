"""What `hydra-ddp doctor` takes out of an error's text, and what it leaves."""

import getpass
import socket

import pytest

from ddp_launcher.doctor.privacy import without_secrets

ENVIRON = {"DB_PASSWORD": "a\\b12", "WANDB_API_KEY": "0123abcd", "KEYRING_BACKEND": "python", "HF_TOKEN_USE": "true"}


@pytest.mark.parametrize(
    "text, shown",
    [
        ("no 'a\\\\b12' or a\\b12", "no '<DB_PASSWORD>' or <DB_PASSWORD>"),
        ("?key=0123abcd&", "?key=<WANDB_API_KEY>&"),
        ("https://me:p/w@proxy/x", "https://<login>@proxy/x"),
        ("to 10.1.2.3. Or [fd00:12::7]:29500", "to <address>. Or [<address>]:29500"),
        ("on ada-box as ada, in /data/ada/x", "on <host> as <user>, in /data/<user>/x"),
        ("/home/ada/x.py, /tmp/doctor/train.py", "~/x.py, <tmp>/train.py"),
        ("GPU-a0d17000-0000-0000 is lost", "GPU-<uuid> is lost"),
        ("lib/python3.11, true, adam, 127.0.0.1:80, c10d::Work, 12:30:05", None),
    ],
)
def test_secrets_and_names_go(monkeypatch, text, shown):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "ada-box")
    assert without_secrets(text, ENVIRON, "/tmp/doctor") == (shown or text)
