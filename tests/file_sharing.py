"""A sweep in which each way to share files is a pair of jobs, and what the launcher says about them."""

import re
import textwrap

# A way is a generator of the job's place in its pair. The two jobs take turns, and change over at each `yield`.
# Two jobs' reports reach the launcher on separate ways, and on a busy machine the later one may arrive first. So a
# turn ends with a file of its own, and the next begins only when the launcher has heard of that.
_TURNS = """
from ddp_launcher.coordinator.shared_files import SharedFiles

def note_turn(self, by, node, used, note=SharedFiles.note):
    return touch(Path(used.path).stem) if used.path.endswith(".turn") else note(self, by, node, used)

SharedFiles.note = note_turn

def take_turns(way, me):
    steps, turn, is_over = way(me), me, False
    while not is_over:
        if turn:
            wait_for(*(f"{way.__name__}-{turn - 1}-{rank}" for rank in range(int(os.environ["WORLD_SIZE"]))))
        try:
            is_over = next(steps, "over") == "over"
        finally:
            (HERE / f"{way.__name__}-{turn}-{os.environ['RANK']}.turn").write_text("")
        turn += 2
"""


def run_pairs(app, source, *, env=None, **settings):
    """Returns the ways, those that made a job suspect, and the warnings. All jobs must have run to their end."""
    ways = re.findall(r"^def ([a-z]\w*)\(me\):", textwrap.dedent(source), re.MULTILINE)
    task = "take_turns(globals()[cfg.way], cfg.me); note(ended=cfg.way)"
    app.write(task, top=_TURNS + textwrap.dedent(source), torch=True)
    output = app.run(f"+way={','.join(ways)}", "+me=0,1", n_jobs=2, code=None, env=env, **settings)
    assert len(app.statuses()) == 2 * len(ways) and set(app.statuses()) <= {"done", "suspect"}, output
    assert set(app.facts("ended")) == set(ways)
    return ways, suspect_ways(output), re.findall(r"(?:both write|Job \d+ reads) \S+/(\S+)[.,]\s", output)


def suspect_ways(output):
    return sorted(set(re.findall(r"way=(\w+)[^)]*\) has (?:written|loaded) /", output)))
