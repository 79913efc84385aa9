"""Moving a program to a machine that has an environment of its own, and perhaps no copy of the project."""

import os
import zlib
from dataclasses import replace
from pathlib import Path

from ddp_launcher.program import own_code
from ddp_launcher.protocol.program import Program


def without_installed_paths(program: Program) -> Program:
    return replace(program, path=[path for path in map(os.path.abspath, program.path) if own_code.is_own_folder(path)])


def settle_in(program: Program, spare_folder: Path, cwd: str | None) -> Program:
    """Adapt the program's paths to this machine. If any source file is missing, write all below `spare_folder`."""
    script = program.script
    files = {path: zlib.decompress(source) for path, source in program.sources.files.items()}
    files.update({script.path: script.source} if script else {})
    root = "" if all(map(os.path.exists, files)) else str(spare_folder)
    if root:
        spare_folder.mkdir(0o700, parents=True, exist_ok=True)  # the originals' permissions are not known here
    for path, source in files.items() if root else ():
        Path(root + path).parent.mkdir(parents=True, exist_ok=True)
        Path(root + path).write_bytes(source)

    def working_dir(path: str) -> str:
        folder = cwd or (path if os.path.isdir(path) else str(spare_folder) + path)
        os.makedirs(folder, exist_ok=True)
        return folder

    if script:
        added_paths = tuple(root + path for path in script.added_paths)
        script = replace(script, path=root + script.path, cwd=working_dir(script.cwd), added_paths=added_paths)
    return replace(
        program,
        path=list(
            dict.fromkeys([*(root + path for path in program.path), *map(os.path.abspath, own_code.import_path())])
        ),
        cwd=working_dir(program.cwd),
        script=script,
        sources=replace(program.sources, files={root + path: source for path, source in program.sources.files.items()}),
    )
