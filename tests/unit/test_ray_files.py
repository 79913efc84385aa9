"""The files of jobs on a Ray node without a shared disk. These modules do not import Ray."""

import os
import zlib
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ddp_launcher.backends.ray.files import FileSender, lasting_copy, save_file, save_log
from ddp_launcher.backends.ray.files_first import FilesFirst
from ddp_launcher.program.shipping import settle_in
from ddp_launcher.protocol.agent import FilePiece, LogPiece
from ddp_launcher.protocol.node import Ended, Exited, FromNode, Prepare, ToNode
from ddp_launcher.protocol.program import Program, Sources
from harness import wait_until


def test_a_jobs_folder_reaches_the_driver_and_a_new_job_does_not_inherit_it(tmp_path):
    on_node, on_driver = tmp_path / "node/0", tmp_path / "driver/0"

    def deliver(piece):
        piece = replace(piece, path=on_driver / piece.path.relative_to(on_node))
        save_log(piece) if isinstance(piece, LogPiece) else save_file(piece, "node")

    sender = FileSender(deliver)
    for attempt in (1, 2):
        sender.start(attempt, on_node, is_new_job=attempt == 1)
        (on_node / "deep").mkdir(parents=True, exist_ok=True)
        for name in ("app.log", "deep/model.pt", "metrics.jsonl"):
            with (on_node / name).open("a") as file:
                file.write(str(attempt))
        (on_node / "empty").touch()
        sender.finish(attempt)
    arrived = {path.name: path.read_text() for path in on_driver.rglob("*") if path.is_file()}
    assert arrived == {"app.log": "12", "model.pt": "12", "empty": ""}
    sender.start(3, on_node, is_new_job=True)
    assert not on_node.exists() and next(tmp_path.glob("node/0.earlier-*/deep/model.pt")).read_text() == "12"
    sender.finish(3)


@pytest.mark.parametrize("last_code, before_the_files", [(0, 1), (1, 2)])
def test_a_job_cannot_be_done_before_its_files_are_sent_but_a_crash_is_told_at_once(last_code, before_the_files):
    sent = []
    files = SimpleNamespace(finish=lambda attempt: sent.append("files"))
    node = FilesFirst(files, lambda envelope: sent.append(envelope.event))
    node.note_command(ToNode(7, Prepare(SimpleNamespace(output_dir="0"), SimpleNamespace(ranks=range(2)), None)))
    events = [Exited(1, 0, "", False), Exited(0, last_code, "", False), Ended()]
    for event in events:
        node.emit(FromNode(7, event))
    wait_until(lambda: Ended() in sent)
    assert sent == [*events[:before_the_files], "files", *events[before_the_files:]]


def test_a_file_is_whole_or_absent(tmp_path):
    path = tmp_path / "model.pt"
    for node, offset, data in [("a", 0, b"aa"), ("b", 0, b"bbb"), ("a", 2, b"a"), ("a", 3, b"")]:
        assert not path.exists()
        save_file(FilePiece(path, offset, data), node)
    with pytest.raises(OSError, match="is missing"):
        save_file(FilePiece(path, 6, b""), "b")
    assert path.read_bytes() == b"aaa"


def test_a_later_agent_keeps_what_jobs_wrote_in_the_working_directory(tmp_path):
    (rays_copy := tmp_path / "_ray_pkg_1").mkdir()
    (rays_copy / "results.csv").write_text("as uploaded")
    (lasting_copy(rays_copy, tmp_path / "sweep") / "results.csv").write_text("by a job")
    assert (lasting_copy(rays_copy, tmp_path / "sweep") / "results.csv").read_text() == "by a job"


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize("mode, arrives_as", [(0o600, 0o600), (0o400, 0o600), (0o640, 0o640), (0o666, 0o644)])
def test_a_private_file_is_private_on_the_driver_from_its_first_piece(tmp_path, usual_umask, mode, arrives_as):
    (on_node := tmp_path / "node").mkdir()
    modes = []

    def deliver(piece):
        save_file(replace(piece, path=tmp_path / "driver/key"), "node")
        modes.extend(path.stat().st_mode & 0o777 for path in (tmp_path / "driver").iterdir())

    (sender := FileSender(deliver)).start(1, on_node, is_new_job=False)
    (on_node / "key").write_text("secret")
    (on_node / "key").chmod(mode)
    sender.finish(1)
    assert modes == [arrives_as] * 2


def test_copies_of_the_project_on_a_node_are_private(tmp_path, usual_umask):
    (rays_copy := tmp_path / "_ray_pkg_1").mkdir()
    assert lasting_copy(rays_copy, tmp_path / "sweep").parent.stat().st_mode & 0o777 == 0o700
    sources = Sources({f"{tmp_path}/gone/model.py": zlib.compress(b"1")}, 0)
    program = Program([], [], str(tmp_path), None, None, sources, {}, b"", b"", {}, None, 0)
    (copy,) = settle_in(program, spare := tmp_path / "spare", None).sources.files
    assert copy.startswith(str(spare)) and os.path.exists(copy) and spare.stat().st_mode & 0o777 == 0o700
