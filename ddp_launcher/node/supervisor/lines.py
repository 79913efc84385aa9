"""Cutting a rank's output into finished lines, and the progress bars that it keeps drawing again."""

import re

_LONGEST_LINE = 1 << 16
_CURSOR_UP = b"\x1b[A"
# Cursor movement and erasing would act on other ranks' lines. Colours stay.
_CURSOR_CODES = re.compile(rb"\x1b\[[\d;?]*[A-Zhl]")
# rich hides the cursor while its display lasts, and erases the display, line by line, before it writes again.
_HIDE, _SHOW = b"\x1b[?25l", b"\x1b[?25h"
_ERASE, _ERASE_ABOVE = b"\r\x1b[2K", b"\x1b[1A\x1b[2K"
_ERASE_DISPLAY = re.compile(re.escape(_ERASE) + b"((?:" + re.escape(_ERASE_ABOVE) + b")*)")
_TALLEST_DISPLAY = 100


class LineSplitter:
    def __init__(self) -> None:
        self._open_line = b""
        self._display: bytes | None = None  # what rich has written since it last erased
        self.progress: bytes | None = None

    def feed(self, data: bytes) -> bytes:
        """Returns the lines that are finished."""
        finished = b""
        while data:
            if self._display is None:
                before, hidden, data = (self._open_line + data).partition(_HIDE)
                self._open_line, self._display = b"", b"" if hidden else None
                finished += self._feed_lines(before)
            else:
                display, shown, data = (self._display + data).partition(_SHOW)
                kept, display = _apply_erasing(display)
                self._display = None if shown or len(display) > _LONGEST_LINE else display
                finished += self._feed_lines(kept + display if self._display is None else kept)
                if self._display:
                    self.progress = _last_state(self._display.strip().rpartition(b"\n")[2])
        return finished

    @property
    def may_be_prompt(self) -> bool:
        return self._open_line.endswith(b" ") and b"\r" not in self._open_line

    def take_prompt(self) -> bytes:
        prompt, self._open_line = _last_state(self._open_line), b""
        return prompt

    def _feed_lines(self, data: bytes) -> bytes:
        lines, newline, self._open_line = (self._open_line + data).rpartition(b"\n")
        finished = lines + newline
        if b"\r" in finished or b"\x1b[" in finished:
            finished = b"".join(map(self._finish_line, lines.split(b"\n")))
        if b"\r" in self._open_line:
            self.progress = _last_state(self._open_line)
            self._open_line = self._open_line[max(0, self._open_line.rstrip(b"\r").rfind(b"\r")) :]
        return finished + self._end_line() if len(self._open_line) > _LONGEST_LINE else finished

    def flush(self) -> bytes:
        return self.feed(_SHOW * (self._display is not None)) + self._end_line()

    def _end_line(self) -> bytes:
        line, self._open_line = _last_state(self._open_line), b""
        self.progress = None
        return line + b"\n" if line.strip() else b""  # an erased bar leaves spaces

    def _finish_line(self, line: bytes) -> bytes:
        if line.endswith(_CURSOR_UP):  # a nested bar, which moves down, draws and moves back up
            self.progress = _last_state(line)
            return b""
        self.progress = None
        return _last_state(line) + b"\n"


def _last_state(line: bytes) -> bytes:
    return _CURSOR_CODES.sub(b"", line).rstrip(b"\r").rpartition(b"\r")[2]


def _apply_erasing(data: bytes) -> tuple[bytes, bytes]:
    """Returns the lines that have outlasted an erasing, and what the next one may still take away."""
    kept, start = b"", 0
    for erasing in _ERASE_DISPLAY.finditer(data):
        if _ERASE_ABOVE.startswith(data[erasing.end() : erasing.end() + len(_ERASE_ABOVE)]):
            break  # more of it may be on its way
        lines = data[start : erasing.start()].split(b"\n")
        kept += b"".join(line + b"\n" for line in lines[: -1 - len(erasing[1]) // len(_ERASE_ABOVE)])
        start = erasing.end()
    lines = data[start:].split(b"\n")
    return kept + b"".join(line + b"\n" for line in lines[:-_TALLEST_DISPLAY]), b"\n".join(lines[-_TALLEST_DISPLAY:])
