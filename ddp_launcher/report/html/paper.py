"""The table of winners with which the page of a sweep with `for_each` opens."""

from collections.abc import Sequence
from typing import Any

from ddp_launcher.report.paper.own import own_sheet
from ddp_launcher.results.rows import Results


def paper_table(results: Results, mean_over: Sequence[str]) -> dict[str, Any] | None:
    sheet, sentence = own_sheet(results, [key.lstrip("+") for key in mean_over])
    if not sheet:
        return None
    return {
        "head": sheet.head,
        "labels": sheet.labels,
        "boxes": [[(box.text, box.is_bold, box.marks) for box in line] for line in sheet.boxes],
        "notes": [sheet.caption_and_advice, *(f"({mark}) {note}" for mark, note in sheet.notes.items()), sentence],
    }
