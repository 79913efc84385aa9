"""Keys, and messages through a real store."""

import pickle
import socket
import threading

import pytest

from ddp_launcher.backends.peers.key import Key, load_key
from ddp_launcher.backends.peers.link import Link
from ddp_launcher.compat.torch import tcp_store
from ddp_launcher.errors import LauncherError
from harness import wait_until


@pytest.fixture
def store():
    return tcp_store.serve(0, loopback=True)


def link(store, secret, *, leads):
    return Link(store, tcp_store.connect("127.0.0.1", store.port), Key(secret), "name", leads=leads)


def test_messages_arrive_in_order_whatever_their_size_and_leave_no_key_behind(store):
    leader, follower = link(store, b"key", leads=True), iter(link(store, b"key", leads=False))
    keys_before = store.num_keys()
    messages = ["first", b"x" * 20_000_000, "last"]
    for message in [None, *messages]:
        leader.send(message)
    assert [next(follower) for _ in messages] == messages
    assert store.num_keys() == keys_before


def test_a_silent_server_is_given_up(monkeypatch):
    monkeypatch.setattr(tcp_store, "_CONNECT_S", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert tcp_store.connect(*silent.getsockname()) is None


class MakesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("fault", ["no key", "wrong key", "meant for another place"])
def test_a_message_without_the_key_is_never_unpickled(store, tmp_path, fault):
    payload = b"." + pickle.dumps(MakesFile(tmp_path / "ran"))
    sealed = {
        "no key": payload,
        "wrong key": Key(b"other").seal("name/down/0", payload),
        "meant for another place": Key(b"key").seal("name/up/0", payload),
    }
    store.set("name/down/0", sealed[fault])
    received = []
    reader = threading.Thread(target=lambda: received.append(next(iter(link(store, b"key", leads=False)))))
    reader.start()
    wait_until(lambda: not store.check(["name/down/0"]))
    link(store, b"key", leads=True).send("genuine")
    reader.join()
    assert received == ["genuine"]
    assert not (tmp_path / "ran").exists()


def test_the_key_file_is_made_once_and_private(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert load_key({}).tag("x") == load_key({}).tag("x") != load_key({"DDP_LAUNCHER_KEY": "given"}).tag("x")
    (path,) = (tmp_path / ".config/hydra-ddp-launcher").iterdir()
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o644)
    with pytest.raises(LauncherError, match="0600"):
        load_key({})
