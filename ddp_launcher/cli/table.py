"""`hydra-ddp table DIR...`"""

import argparse
import contextlib
import sys
from pathlib import Path

from ddp_launcher.backends import queue
from ddp_launcher.report import text
from ddp_launcher.report.paper import formats
from ddp_launcher.report.paper.request import make_request
from ddp_launcher.report.paper.sheet import make_sheet
from ddp_launcher.report.writer import is_terminal
from ddp_launcher.results.rows import SweepJobs, tabulate
from ddp_launcher.settings.keys import split_keys

_FORMATS = {"text": formats.as_text, "markdown": formats.as_markdown, "latex": formats.as_latex}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_keys(option: str, summary: str) -> None:
        add(option, type=split_keys, action="extend", default=[], metavar="KEY", help=summary)

    add = parser.add_argument
    add("dirs", type=Path, nargs="+", metavar="DIR", help="a sweep's folder (hydra.sweep.dir)")
    add_keys("--rows", "what is compared, such as the method. Join several keys by commas")
    add_keys("--cols", "where it is compared, such as the data set")
    add("--show", required=True, metavar="X:max", help="the result to show, with :max or :min for the better end")
    add("--select", metavar="Y:min", help="the result that picks each run's step, and in a grid the config")
    add_keys("--mean-over", "the key that is a seed (hydra.launcher.mean_over, or else seed)")
    add("--baseline", action="append", default=[], metavar="KEY=VALUE", help="add each row's difference from this row")
    add("--format", choices=[*_FORMATS, "csv"], default="text")


def execute(arguments: argparse.Namespace) -> None:
    folders = {folder.resolve(): folder for folder in arguments.dirs}.values()  # a folder named twice counts once
    results = tabulate([SweepJobs.read(folder, is_live=queue.is_live(folder)) for folder in folders])
    options = {name: getattr(arguments, name) for name in ("rows", "cols", "show", "select", "mean_over", "baseline")}
    request = make_request(results, **options)
    sheet = make_sheet(request)
    if arguments.format == "csv":
        output = formats.as_csv(sheet, request, on_terminal=is_terminal(sys.stdout))
        print(text.escape(sheet.caption_and_advice), file=sys.stderr)
    else:
        output = _FORMATS[arguments.format](sheet)
    # A reader such as `head` may leave early. Any other error, as from a full disk, fails the command.
    with contextlib.suppress(BrokenPipeError), open(sys.stdout.fileno(), "wb", closefd=False) as stdout:
        stdout.write(output.encode(sys.stdout.encoding, "replace"))
