"""Following a section of the manual as its reader would, so that its commands and their output cannot go stale.

- A block after "Save this as `NAME`:" is written to that file.
- A `diff` block is applied to train.py.
- A `bash` block is run, and must succeed.
- A `text` block is output of the command before it. Each of its lines must appear there, but numbers and spacing may
  differ, `...` stands for any text, and /home/me for the test's folder.
"""

import re
import sys
from pathlib import Path
from typing import NamedTuple

from harness import ROOT

_BLOCK = re.compile(r"(?:Save this as `(\S+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)
_NUMBER = r"-?(\d+m)?\d+(\.\d+)?(e[-+]\d+)?( [kMG]B)?"  # also the minutes of a time, and the unit of a size

# What a search prints depends on its draws, and on the order in which its jobs end.
LUCK = (
    r"^Tuning (gained \S+( \(95% interval .*?\))? over|found nothing better than)(?= the config's own values)",
    r"\d+ done(, \d+ pruned)?$",
    r"among the .*? ran to (its|their) end",
    r"(?<=\d)( \(tied with [^)]*\))?: \S+=.*",  # the winner's overrides
    r"± [\d.]+( \*)?( \([a-z, ]+\))*",  # an entry's marks
)


class Block(NamedTuple):
    file: str
    language: str
    text: str


def blocks(page, heading):
    """The code blocks from this heading to the next one."""
    _, found, rest = (ROOT / page).read_text().partition(f"# {heading}\n")
    assert found, f"{page} has no heading {heading}"
    return [Block(*block) for block in _BLOCK.findall(rest.partition("\n## ")[0])]


class Reader:
    def __init__(self, app):
        self.app, self.output = app, ""
        self.varying = ()  # patterns for words that may differ from the page, as numbers may
        app.env["PATH"] = f"{Path(sys.executable).parent}:{app.env['PATH']}"

    def follow(self, heading, page="docs/recipes.md", steps=None):
        """`steps` maps a command's first words to a function that takes the place of `run` for it, once."""
        steps = dict(steps or {})
        for file, language, text in blocks(page, heading):
            if file:
                self.app.file(file, text)
            elif language == "diff":
                self._edit(text.splitlines(keepends=True))
            elif language == "bash":
                words = next((words for words in steps if text.startswith(words)), None)
                steps.pop(words, self.run)(text)
            else:
                assert language == "text", f"Nothing tests this block:\n{text}"
                self._compare(text)
        assert not steps, f"The page no longer has {list(steps)}"

    def run(self, command, code=0, meanwhile=lambda process: None):
        run = self.app.spawn(["bash", "-ec", command])
        meanwhile(run.process)
        self.output = run.wait(code).output

    def _edit(self, diff):
        script = self.app.folder / "train.py"
        old, new = ("".join(line[1:] for line in diff if line[0] != left_out) for left_out in "+-")
        assert script.read_text().count(old) == 1, old
        script.write_text(script.read_text().replace(old, new))

    def _compare(self, shown):
        output = self.output.replace(str(self.app.folder), "/home/me")
        printed = [self._shape(line) for line in output.splitlines()]
        for line in shown.splitlines():
            pattern = ".*".join(re.escape(part.strip()) for part in self._shape(line).split("..."))
            assert any(re.fullmatch(pattern, each) for each in printed), f"No line is like\n{line}\nin\n{output}"

    def _shape(self, line):
        for pattern in (*self.varying, _NUMBER, "─+"):
            line = re.sub(pattern, "#", line)
        return " ".join(line.split())
