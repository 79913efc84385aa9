"""The key, and the link between the leader and a follower, over loopback."""

import contextlib
import pickle
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from ddp_launcher.backends.peers.key import Key, load_key
from ddp_launcher.backends.peers.link import Link, LinkLost, WrongKey
from ddp_launcher.backends.peers.plan import Plan
from ddp_launcher.errors import LauncherError

PATIENT, IMPATIENT = Plan(), Plan(conf={"keep_alive_interval": 0.01})


@pytest.fixture
def connect():
    """Gives both ends of a new connection."""
    with contextlib.ExitStack() as opened, socket.create_server(("127.0.0.1", 0)) as server:
        yield lambda: (
            opened.enter_context(socket.create_connection(server.getsockname())),
            opened.enter_context(server.accept()[0]),
        )


def shake_hands(ends, follower_key=b"key", follower_session="one", follower_plan=PATIENT):
    with ThreadPoolExecutor() as threads:
        return (
            threads.submit(Link, ends[0], Key(b"key"), "one", PATIENT, leads=True),
            threads.submit(Link, ends[1], Key(follower_key), follower_session, follower_plan, leads=False),
        )


def links(ends, **options):
    return [future.result() for future in shake_hands(ends, **options)]


def test_messages_arrive_in_order_whatever_their_size_and_the_end_is_noticed(connect):
    leader, follower = links(connect())
    messages = ["first", b"x" * 10_000_000, "last"]
    for message in messages:
        leader.send(message)
    assert [follower.receive() for _ in messages] == messages
    follower.send("goodbye")
    follower.close()
    assert leader.receive() == "goodbye"
    with pytest.raises(LinkLost, match="has closed its connection"):
        leader.receive()


def test_an_idle_link_sends_heartbeats_which_are_no_messages(connect):
    ends = connect()
    leader, follower = links(
        ends, follower_plan=Plan(conf={"keep_alive_interval": 0.01, "keep_alive_max_attempt": 1e4})
    )
    assert ends[0].recv(1, socket.MSG_PEEK)
    follower.send("first")
    assert leader.receive() == "first"
    follower.close()


def test_a_silent_server_is_given_up(connect):
    with pytest.raises(LinkLost, match=r"has not been heard for 0\.03 s"):
        Link(connect()[0], Key(b"key"), "one", IMPATIENT, leads=False)


@pytest.mark.parametrize(
    "options, error", [({"follower_key": b"other"}, WrongKey), ({"follower_session": "two"}, LinkLost)]
)
def test_both_sides_tell_another_key_from_another_sweep(connect, options, error):
    assert [type(future.exception()) for future in shake_hands(connect(), **options)] == [error, error]


class MakesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("fault", ["no tag", "from another connection", "from the other direction", "out of order"])
def test_a_message_with_a_wrong_tag_is_never_unpickled(connect, tmp_path, fault):
    ends, other_ends = connect(), connect()
    (leader, follower), (other_leader, _) = links(ends), links(other_ends)
    message = MakesFile(tmp_path / "ran")

    def recorded(sender, receiving_end):
        sender.send(message)
        return receiving_end.recv(1 << 16)

    if fault == "no tag":
        frame = struct.pack("!Q", len(pickle.dumps(message))) + pickle.dumps(message)
    elif fault == "from another connection":
        frame = recorded(other_leader, other_ends[1])
    elif fault == "from the other direction":
        frame = recorded(follower, ends[0])
    else:
        _, frame = recorded(leader, ends[1]), recorded(leader, ends[1])
    ends[0].sendall(frame)
    with pytest.raises(LinkLost, match="without this sweep's key"):
        follower.receive()
    assert not (tmp_path / "ran").exists()


def test_a_silent_store_is_given_up(monkeypatch):
    from ddp_launcher.compat.torch import tcp_store

    monkeypatch.setattr(tcp_store, "_CONNECT_S", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert tcp_store.connect(*silent.getsockname()) is None


def test_the_key_file_is_made_once_and_private(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert load_key({}).tag("x") == load_key({}).tag("x") != load_key({"DDP_LAUNCHER_KEY": "given"}).tag("x")
    (path,) = (tmp_path / ".config/hydra-ddp-launcher").iterdir()
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o644)
    with pytest.raises(LauncherError, match="0600"):
        load_key({})
