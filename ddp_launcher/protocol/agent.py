"""Between the driver and its agent on a Ray node. Commands are those of any node; events may also be files."""

from dataclasses import dataclass
from pathlib import Path

from ddp_launcher.protocol.node import FromNode, ToNode


@dataclass(frozen=True)
class FilePiece:
    """Part of a job's file, from a node that does not see the driver's sweep folder."""

    path: Path
    data: bytes


ToAgent = ToNode
FromAgent = FromNode | FilePiece
