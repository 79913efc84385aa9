"""The table's caption: what is shown, how it was chosen, and how far the comparison reaches."""

from collections.abc import Iterable, Sequence

from ddp_launcher.report import text
from ddp_launcher.report.layout import some
from ddp_launcher.report.notes import TUNING_LUCK, how_to_compare_methods
from ddp_launcher.report.paper.entries import Entry, unexplained_keys
from ddp_launcher.report.paper.request import Request
from ddp_launcher.report.paper.scores import objective_of_search


def write_caption(entries: Sequence[Entry], request: Request, legend: Sequence[str]) -> tuple[str, str]:
    """The caption, and advice on how to say more. `legend` explains the bold entries and the differences."""
    results, scored = request.results, [entry for entry in entries if entry.by_seed]
    sentences = [_what(scored, request), *_searches(entries), *_grids(entries, request)]
    sentences += [rule for entry in entries for rule in entry.rules]
    choosers = [objective_of_search(each.trials[0]) for entry in entries for each in entry.searches]
    if request.show.name in [goal.name for goal in (*choosers, request.select) if goal]:
        sentences.append(f"{request.show.name} has also made the choice, so it is optimistic.")
    sentences += legend
    if len({row.cells[results.code] for entry in scored for row in entry.runs if row.record.attempts}) > 1:
        sentences.append("The runs did not all use the same code.")
    if keys := unexplained_keys(scored, request):
        sentences.append(f"The runs did not all use the same {some(keys)}.")
    sentences += ["The sweep is still running." for sweep in results.sweeps if sweep.is_live]
    sentences += [note for sweep in results.sweeps for note in sweep.damage]
    advice = ""
    if tuned_once := [entry.searches[0] for entry in entries if len(entry.searches) == 1]:
        methods = tuned_once[0].trials[0].sweep.info.for_each or [*request.rows, *request.cols]
        seeds = [*(key for entry in entries for key in entry.seed_keys), *request.over]
        has_final_round = any(search.final_runs for search in tuned_once)
        sentences.append(TUNING_LUCK)
        advice = how_to_compare_methods(methods, seeds, has_final_round=has_final_round)
    return " ".join(dict.fromkeys(sentences)), advice


def _what(scored: Sequence[Entry], request: Request) -> str:
    better = "higher" if request.show.direction == "maximize" else "lower"
    axes = [
        f"{' / '.join(keys)} ({axis})" for keys, axis in ((request.rows, "rows"), (request.cols, "columns")) if keys
    ]
    title = f"{request.show.name} ({better} is better)" + f" by {' and '.join(axes)}" * bool(axes)
    counts = [len(entry.by_seed) for entry in scored]
    if max(counts, default=0) < 2:
        return title + ", from one run each (n=1)." if counts else title + "."
    keys = dict.fromkeys(key for entry in scored for key in entry.seed_keys)
    return f"{title}: mean ± standard deviation over {' and '.join(keys)} (n={_span(counts)})."


def _searches(entries: Sequence[Entry]) -> Iterable[str]:
    searches = [search for entry in entries for search in entry.searches]
    for goal in filter(None, dict.fromkeys(objective_of_search(each.trials[0]) for each in searches)):
        alike = [each for each in searches if objective_of_search(each.trials[0]) == goal]
        trials = _span(each.count for each in alike)
        budgets = dict.fromkeys(filter(None, (each.trials[0].sweep.info.budget_s for each in alike)))
        within = f" from a budget of {' or '.join(map(text.duration, budgets))}" * bool(budgets)
        finalists = [len({row.record.first_job for row in each.final_runs}) for each in alike if each.winner.is_final]
        final = f", and then among {_span(finalists, 'finalist')} by their mean on new runs" if finalists else ""
        seeds = dict.fromkeys(key for entry in entries if len(entry.searches) > 1 for key in entry.seed_keys)
        each_seed = "".join(f" and {key}" for key in seeds)
        chosen = f"the {goal.end} {goal.name} among {trials} trials{within}{final}"
        yield f"For each entry{each_seed}, a search chose {chosen}."


def _grids(entries: Sequence[Entry], request: Request) -> Iterable[str]:
    keys = dict.fromkeys(key for entry in entries for key in entry.selected_keys)
    if keys and (select := request.select):
        configs = _span((entry.configs for entry in entries if entry.configs), "config")
        grid = f"a grid of {configs} over {' and '.join(keys)}"
        yield f"For each entry, the {select.end} mean {select.name} chose from {grid}."


def _span(counts: Iterable[int], noun: str = "") -> str:
    low, *_, high = sorted([*counts] * 2)
    return (str(low) if low == high else f"{low} to {high}") + f" {noun}{'s' * (high != 1)}" * bool(noun)
