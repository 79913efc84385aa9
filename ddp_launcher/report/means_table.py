"""The table of means, which ends with the verdict."""

import shlex
from collections import Counter, defaultdict

from ddp_launcher.errors import LauncherError
from ddp_launcher.report import text
from ddp_launcher.report.columns import main_outputs, shown_outputs, shown_settings
from ddp_launcher.report.layout import MOST_ROWS, Layout, ranges, some, units_of
from ddp_launcher.report.notes import TUNING_LUCK
from ddp_launcher.results.means import Group, Means, average, choose_groups, own_keys
from ddp_launcher.results.rows import Results, Search, as_float, is_number
from ddp_launcher.results.selection import View
from ddp_launcher.results.verdict import Sample, verdict

_LONGEST_NAME = 80  # of a config in the verdict


def render_own_means(results: Results) -> str:
    """What follows the table of jobs if the sweep has repeats."""
    if not (over := own_keys(results)):
        return ""
    try:
        return "\n" + render_means(average(results, over), View())
    except LauncherError as error:  # no job has the key, which is no reason to withhold the table of jobs
        return text.escape(str(error).replace("--mean-over ", "hydra.launcher.mean_over=", 1)) + "\n"


def render_means(means: Means, view: View) -> str:
    results, groups = means.results, choose_groups(means, view)
    shown = groups if view.every_job else groups[:MOST_ROWS]
    keys = [
        means.name_of(key) for key in means.keys if key in (*results.swept, *shown_settings(results), *results.places)
    ]
    swept = [means.name_of(key) for key in means.keys if key in results.swept]

    def with_spread(outputs: list[str]) -> list[str]:
        """A result that is the same in all repeats, such as the last epoch, needs no column of zeros."""
        names = [means.name_of(name) for name in outputs if name in means.outputs]
        varied = {name for name in names if any(group.cells.get(f"{name}.std", 0) != 0 for group in shown)}
        return [column for name in names for column in (name, *[f"{name}.std"] * (name in varied))]

    outputs = with_spread(shown_outputs(results))
    names = ["jobs", *(view.columns or [*keys, "status", "n", "seconds", *outputs, *filter(None, [view.sort])])]
    needed = {"jobs", "status", "n", view.sort or "", *view.columns, *with_spread(main_outputs(results))}
    rows = [{name: group.get(name) for name in view.columns} | group.cells | {"jobs": _jobs(group)} for group in shown]
    layout = Layout(rows, names, needed, keys=swept, minor=results.columns_from("config"), units=units_of(results))

    noun = "finalist" if means.is_final and not view.every_job else "config"
    notes = [f"{len(groups)} {noun}{'s' * (len(groups) != 1)}, each a mean over {', '.join(means.over)}"]
    command = _status_command(means)
    notes += [note for sweep in results.sweeps for note in sweep.damage]
    if results.code in means.keys:
        notes.append(f"Jobs of other code have rows of their own. To join them: {command},{results.code}")
    if layout.hidden:
        notes.append(f"No room for {some(layout.hidden)}: {command} --csv")
    if len(shown) < len(groups):
        notes.append(f"{len(groups) - len(shown)} more: {command} --all")
    return layout.render(map(text.literal, notes + verdicts(means, view)))


def verdicts(means: Means, view: View) -> list[str]:
    """Each search has its own: what differs between two searches, such as their data, is no merit of a config."""
    results, parts = means.results, means.by_search()
    sentences = [
        results.title_of(search) + sentence
        for search, part in parts.items()
        for sentence in _verdicts_within(search, part, view)
    ]
    # With `for_each`, a search's finalists share their method, and the table of winners has this note.
    finals = [search[0].info for search, part in parts.items() if search and part.is_final and len(part.groups) > 1]
    if finals and not finals[0].for_each and not any(map(results.withheld, parts)):
        sentences[-1] += f" {TUNING_LUCK}"
    return sentences


def _verdicts_within(search: Search | None, means: Means, view: View) -> list[str]:
    """One sentence, or one for each objective. A result whose direction nobody gave may be a counter, and gets none."""
    results = means.results
    if withheld := results.withheld(search):
        return [f"No config leads, since {withheld}."]
    if search and not results.goal.directions:
        return ["No config leads here, since the folders differ in their objectives."]
    sort = next((name for name in means.outputs if means.name_of(name) == view.sort), None)
    objectives = list(zip(results.objectives, results.objective_names, results.goal.directions, strict=True))
    if len(objectives) > 1:
        front = "; ".join(_jobs(group) for group in means.groups[:MOST_ROWS] if group.cells["best"])
        return [f"* Pareto front of the means: jobs {front}"] * bool(front) + [_verdict(means, *x) for x in objectives]
    if objectives:
        return [_verdict(means, *objectives[0])]
    if sort:
        return [_verdict(means, sort, sort, "maximize" if view.descending else "minimize")]
    if not means.own_outputs:
        return ["No finished job has returned or logged a number, so no config leads."]
    command = f"{_status_command(means)} --sort RESULT"
    return [f"For a verdict, name the result, and add --descending if higher is better: {command}"]


def _status_command(means: Means) -> str:
    folders = shlex.join(str(sweep.dir) for sweep in means.results.sweeps)
    return f"hydra-ddp status {folders} --mean-over {shlex.quote(','.join(means.over))}"


def _verdict(means: Means, column: str, title: str, direction: str) -> str:
    contenders = [group for group in means.groups if group.competes]
    names = _names(means, contenders)
    samples = [
        Sample(names[group], {seed: as_float(row.cells[column]) for seed, row in group.by_seed.items()})
        for group in contenders
        if group.is_complete and is_number(mean := group.cells.get(means.name_of(column))) and mean == mean
    ]
    among = f"the {len(samples)} {'finalists' if means.is_final else 'configs'}"
    if len(samples) < len(contenders):
        among += f" (of {len(contenders)}) with a result from every repeat"
    return verdict(samples, title, direction, among, is_final=means.is_final)


def _names(means: Means, groups: list[Group]) -> dict[Group, str]:
    """The overrides that differ, and other columns only as far as they are needed to tell the configs apart."""
    names = dict.fromkeys(groups, "")
    overridden = means.results.columns_from("override")
    for key in sorted(means.keys, key=lambda key: key not in overridden):
        column = means.name_of(key)
        cells = {
            group: f"{key}={text.cell(group.cells[column], 6)}" if column in group.cells else "" for group in groups
        }
        by_name = defaultdict(set)
        for group in groups:
            by_name[names[group]].add(cells[group])
        is_swept = key in overridden and len(set(cells.values())) > 1
        for group in groups:
            if is_swept or len(by_name[names[group]]) > 1:
                names[group] = f"{names[group]} {cells[group]}".strip()
    counts = Counter(names.values())
    return {
        group: name if counts[name] == 1 and 0 < len(name) <= _LONGEST_NAME else f"the config of jobs {_jobs(group)}"
        for group, name in names.items()
    }


def _jobs(group: Group) -> str:
    return ranges(group.cells["jobs"]).replace(", ", ",")
