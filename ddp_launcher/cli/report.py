"""`hydra-ddp report DIR`"""

import argparse
from pathlib import Path

from ddp_launcher.backends import queue
from ddp_launcher.errors import LauncherError
from ddp_launcher.report.html.page import render_page
from ddp_launcher.settings.keys import split_keys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR", help="the sweep's folder (hydra.sweep.dir)")
    parser.add_argument(
        "--mean-over",
        type=split_keys,
        action="extend",
        default=[],
        metavar="KEY",
        help="compare configs by their mean over this key, if the sweep has not set hydra.launcher.mean_over",
    )
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="where to write it (DIR/report.html)")


def execute(arguments: argparse.Namespace) -> None:
    path = arguments.output or arguments.dir / "report.html"
    page = render_page(arguments.dir, is_live=queue.is_live(arguments.dir), mean_over=arguments.mean_over)
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise LauncherError(f"{path} cannot be written: {error.strerror}. Choose another file with -o.") from None
    print(path.absolute())
