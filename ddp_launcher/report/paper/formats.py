"""The table as text, Markdown, LaTeX and CSV. In each, users' text stays text."""

import csv
import io
import re

from rich.cells import cell_len

from ddp_launcher.report import text
from ddp_launcher.report.notes import pasteable_overrides
from ddp_launcher.report.paper.request import Request
from ddp_launcher.report.paper.sheet import NO_NUMBER, Box, Sheet, mean_and_deviation

_LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    # At a row's start, these would be read as an option of the `\\` or the rule before it.
    **{char: f"{{{char}}}" for char in "[]*"},
}


def as_text(sheet: Sheet) -> str:
    """A star stands for bold, which a pipe would lose."""
    lines = [[text.escape(each) for each in sheet.head]]
    for names, boxes in zip(sheet.labels, sheet.boxes, strict=True):
        words = (box.text + " *" * box.is_bold + f" ({box.marks})" * bool(box.marks) for box in boxes)
        lines.append([*map(text.escape, names), *words])
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    head, *body = (
        "  ".join(each + " " * (width - cell_len(each)) for each, width in zip(line, widths, strict=True)).rstrip()
        for line in lines
    )
    caption = sheet.caption_and_advice.replace("Bold: ", "* marks ")
    notes = [caption, *(f"({mark}) {note}" for mark, note in sheet.notes.items())]
    return "\n".join([head, "─" * (sum(widths) + 2 * len(widths) - 2), *body, *map(text.escape, notes), ""])


def as_markdown(sheet: Sheet) -> str:
    def escape(words: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$#@]", r"\\\g<0>", text.escape(words))

    def number(box: Box) -> str:
        return (f"**{box.text}**" if box.is_bold else box.text) + f" <sup>{box.marks}</sup>" * bool(box.marks)

    lines = [list(map(escape, sheet.head)), ["---"] * len(sheet.labels[0]) + ["--:"] * len(sheet.boxes[0])]
    lines += [
        [*map(escape, names), *map(number, boxes)] for names, boxes in zip(sheet.labels, sheet.boxes, strict=True)
    ]
    notes = [
        escape(sheet.caption_and_advice),
        *(f"<sup>{mark}</sup> {escape(note)}" for mark, note in sheet.notes.items()),
    ]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + "".join(f"\n{note}\n" for note in notes)


def as_latex(sheet: Sheet) -> str:
    def escape(words: str) -> str:
        escaped = "".join(_LATEX.get(char, char) for char in text.escape(words))
        return re.sub(r"([-,])(?=\1)", r"\1{}", escaped)  # two of them would merge into another sign

    def number(box: Box) -> str:
        words = box.text.replace("-", "$-$").replace("±", r"$\pm$").replace(NO_NUMBER, "--")
        return (rf"\textbf{{{words}}}" if box.is_bold else words) + mark(box.marks)

    def mark(letters: str) -> str:
        return rf"\textsuperscript{{{letters}}}" * bool(letters)

    body = ([*map(escape, names), *map(number, boxes)] for names, boxes in zip(sheet.labels, sheet.boxes, strict=True))
    caption = [escape(sheet.caption), *(mark(letter) + escape(note) for letter, note in sheet.notes.items())]
    lines = [
        r"% Needs \usepackage{booktabs}",
        *[f"% {text.escape(sheet.advice)}"] * bool(sheet.advice),
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{' '.join(caption)}}}",
        r"\smallskip",
        rf"\begin{{tabular}}{{{'l' * len(sheet.labels[0])}{'c' * len(sheet.boxes[0])}}}",
        r"\toprule",
        " & ".join(map(escape, sheet.head)) + r" \\",
        r"\midrule",
        *(" & ".join(line) + r" \\" for line in body),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def as_csv(sheet: Sheet, request: Request, *, on_terminal: bool) -> str:
    """A line for each entry, with all digits."""
    keys, name = [*request.rows, *request.cols], request.show.name
    compared = ["difference", "difference.low", "difference.high"] * bool(request.baseline)
    lines: list[list[object]] = [[*keys, name, f"{name}.std", "n", "bold", *compared, "overrides", "notes"]]
    for entry in sheet.entries:
        settings = [None if entry.settings[key] is ... else entry.settings[key] for key in keys]
        line = [*settings, *mean_and_deviation(entry), len(entry.by_seed), entry in sheet.bold]
        if request.baseline:
            found = sheet.differences.get(entry)
            line += [found.value, *(found.bounds or (None, None))] if found else [None] * 3
        overrides = pasteable_overrides([row.record for row in entry.runs], []) if entry.runs else None
        lines.append([*line, overrides, " ".join(dict.fromkeys(entry.remarks))])
    file = io.StringIO()
    csv.writer(file).writerows([text.csv_cell(value, on_terminal) for value in line] for line in lines)
    return file.getvalue()
