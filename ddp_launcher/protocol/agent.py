"""Between the driver and its agent on a Ray node. A node without a shared disk also sends its jobs' files."""

from dataclasses import dataclass
from pathlib import Path

from ddp_launcher.protocol.node import FromNode, ToNode


@dataclass(frozen=True)
class LogPiece:
    """The new end of a job's log. The driver appends it, since an earlier attempt may have run on another node."""

    path: Path
    data: bytes


@dataclass(frozen=True)
class FilePiece:
    """Part of any other file in a job's folder. A piece without data ends the file."""

    path: Path
    offset: int
    data: bytes
    mode: int = 0o666  # the original's permissions


ToAgent = ToNode
FromAgent = FromNode | LogPiece | FilePiece
