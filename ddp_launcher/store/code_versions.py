"""Jobs differ in code only if a file that both imported differs, apart from comments and layout."""

import ast
import functools
import os
import shlex
import zipfile
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

from ddp_launcher.store.code import MAIN, code_file, read_code
from ddp_launcher.store.record import JobRecord

_WITH_DOCSTRING = ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef
_Sources = dict[str, bytes]  # by `Manifest.name_of`


class CodeVersions:
    """It opens the archives in `.ddp/code` only if jobs name different ones."""

    def __init__(self) -> None:
        self._archive = functools.cache(_read_archive)

    def labels(self, jobs: Iterable[tuple[Path, JobRecord]]) -> dict[JobRecord, str]:
        """Takes each job with its sweep's folder. Jobs get one label if they agree: the `code` of the first of them."""
        jobs = list(jobs)
        labels = self._labels([(sweep_dir, record) for sweep_dir, record in jobs if record.code])
        # A job that was killed at once has not recorded its code. It will have the latest when it runs again.
        latest = list(labels.values())[-1:]
        return {
            record: label for _, record in jobs for label in latest if record.attempts and not record.has_result
        } | labels

    def _labels(self, ran: list[tuple[Path, JobRecord]]) -> dict[JobRecord, str]:
        if len({record.code for _, record in ran}) == 1:
            return {record: str(record.code) for _, record in ran}
        first_start: dict[str | None, float] = {}
        for _, record in sorted(ran, key=lambda job: job[1].started_at or 0):
            first_start.setdefault(record.code, record.started_at or 0)
        versions: dict[str, _Sources] = {}  # by label, the files that its jobs have imported
        labels = {}
        for sweep_dir, record in sorted(ran, key=lambda job: (first_start[job[1].code], job[1].code)):
            own = self._imported(sweep_dir, record)
            agreeing = (label for label, sources in versions.items() if not _differing(own, sources))
            labels[record] = label = next(agreeing, str(record.code))
            versions.setdefault(label, {}).update(own)
        return labels

    def stale(self, sweep_dir: Path, records: Iterable[JobRecord]) -> list[JobRecord]:
        """Those that imported a file of which a later job imported another version."""
        ran = sorted((record for record in records if record.code), key=lambda record: record.started_at or 0)
        if len({record.code for record in ran}) < 2:
            return []
        newest = {name: source for record in ran for name, source in self._imported(sweep_dir, record).items()}
        return [record for record in ran if _differing(self._imported(sweep_dir, record), newest)]

    def changed_files(self, sweep_dir: Path, record: JobRecord, code: str) -> list[str]:
        """Those of the job's files that are different in the archive `code`."""
        if record.code in (None, code):
            return []
        now, script = self._archive(sweep_dir, code)
        return [script if name == MAIN else name for name in _differing(self._imported(sweep_dir, record), now)]

    def _imported(self, sweep_dir: Path, record: JobRecord) -> _Sources:
        sources, _ = self._archive(sweep_dir, str(record.code))
        return (
            sources
            if record.imports is None
            else {name: sources[name] for name in (MAIN, *record.imports) if name in sources}
        )


def redo_command(sweep_dir: Path, stale: Sequence[JobRecord], labels: dict[JobRecord, str]) -> str:
    """`labels` are those of the table's jobs."""
    wanted = dict.fromkeys(labels[record] for record in stale)
    if sum(label in wanted for label in labels.values()) == len(stale):
        which = f"--where code={','.join(wanted)}"
    else:
        which = " ".join(map(str, sorted({record.job for record in stale})))
    return f"hydra-ddp rerun {shlex.quote(str(sweep_dir))} {which} --replace"


def _read_archive(sweep_dir: Path, code: str) -> tuple[_Sources, str]:
    """Also the script's name. An archive that cannot be read counts as a script that differs from all others."""
    try:
        files, manifest = read_code(code_file(sweep_dir, code))
    except (OSError, KeyError, TypeError, ValueError, zipfile.BadZipFile):
        return {MAIN: f"archive_{code}".encode()}, "unknown"
    sources = {manifest.name_of(path): source for path, source in files.items()}
    return sources, os.path.basename(manifest.script or "unknown")


def _differing(one: _Sources, other: _Sources) -> list[str]:
    edited = (name for name, source in one.items() if other.get(name, source) != source)
    return [name for name in edited if _meaning(one[name]) != _meaning(other[name])]


@functools.lru_cache(maxsize=256)
def _meaning(source: bytes) -> Hashable:
    """Its syntax tree, without docstrings."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return source
    for node in ast.walk(tree):
        if isinstance(node, _WITH_DOCSTRING) and ast.get_docstring(node, clean=False) is not None:
            del node.body[0]
    return ast.dump(tree)
