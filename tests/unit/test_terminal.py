"""What ranks get of a terminal: the keyboard, and progress bars."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from ddp_launcher.node.supervisor.lines import LineSplitter

ERASE_TWO = b"\r\x1b[2K\x1b[1A\x1b[2K"
DISPLAY = b"first\n\x1b[?25la 1\nb 1" + ERASE_TWO + b"said\na 2\nb 2" + ERASE_TWO + b"a 3\nb 3\n\x1b[?25hlast\n"


@given(st.lists(st.integers(0, len(DISPLAY)), max_size=6))
def test_a_display_is_read_alike_however_it_was_cut(cuts):
    splitter, cuts = LineSplitter(), [0, *sorted(cuts), len(DISPLAY)]
    lines = b"".join(splitter.feed(DISPLAY[start:end]) for start, end in itertools.pairwise(cuts))
    assert lines + splitter.flush() == b"first\nsaid\na 3\nb 3\nlast\n"
