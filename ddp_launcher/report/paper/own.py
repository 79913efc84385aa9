"""The table with which a sweep with `for_each` ends, and its report opens."""

import shlex

from ddp_launcher.errors import LauncherError
from ddp_launcher.report import text
from ddp_launcher.report.means_table import render_own_means
from ddp_launcher.report.paper.formats import as_text
from ddp_launcher.report.paper.request import make_request
from ddp_launcher.report.paper.sheet import Sheet, make_sheet
from ddp_launcher.results.rows import Results


def own_sheet(results: Results, mean_over: list[str] | None = None) -> tuple[Sheet | None, str]:
    """The objective, by the first key of `for_each` and its others. The sentence says how to get other tables."""
    (sweep,) = results.sweeps
    info = sweep.info
    if not info.for_each or len(info.directions) != 1:
        return None, ""
    seeds = mean_over or info.mean_over
    keys = [key for key in info.for_each if key not in seeds]
    options = {"--rows": keys[:1], "--cols": keys[1:], "--mean-over": mean_over}
    words = [word for option, each in options.items() if each for word in (option, ",".join(each))]
    command = shlex.join(["hydra-ddp", "table", str(sweep.dir), *words, "--show", "RESULT:max"])
    try:
        request = make_request(results, keys[:1], keys[1:], (info.metrics or ["value"])[0], mean_over=mean_over or ())
        return make_sheet(request), f"For another result, such as a test score: {command}"
    except LauncherError as error:  # that is no reason to withhold the table of jobs
        return None, f"There is no table of the winners. {error}"


def render_ending(results: Results) -> str:
    """What follows the table of jobs: this table, or else the means of a sweep with repeats."""
    sheet, sentence = own_sheet(results)
    table = f"\n{as_text(sheet)}" if sheet else render_own_means(results)
    return table + f"{text.escape(sentence)}\n" * bool(sentence)
