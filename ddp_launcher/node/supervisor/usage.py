"""Measuring what an attempt's processes use on this node: host memory, and the GPUs' memory and time.

It runs in the supervisor, after the ranks were forked, so no rank inherits an open NVML. Ranks do nothing for it.
A job that ends before the first sample costs two idle threads and one message.
"""

import math
import resource
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import psutil

from ddp_launcher.node import cards
from ddp_launcher.protocol import node as m
from ddp_launcher.system.extras import Extra, ExtraOff, off_on_error
from ddp_launcher.system.threads import start_thread

_MB = 2**20
_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 2  # between samples; it grows with the job's age
_PAUSE_PER_CPU_S = 300  # reading the page tables of a large job is slow, and may take 0.3% of a core at most
_SHORT_JOB_S = 2  # such a job's memory is not sampled, since that would slow it; the kernel's peaks count
_FEWEST_GPU_SAMPLES = 3
# A card is the job's alone if no other process is listed, and no more than this is taken by the driver and by processes
# that are not listed, such as a desktop or those of other containers.
_MOST_UNLISTED_MEMORY = 1536 * _MB
_LEAST_SHARE_ALONE = 0.9  # of the time; the previous job's processes may still be listed in the first sample


class ProcessMemory(NamedTuple):
    """In bytes, with the names that Linux and psutil use."""

    rss: int  # all its pages in RAM
    pss: int  # each page divided by the number of processes that share it
    uss: int  # the pages that it shares with no process


def memory_of_all(processes: Sequence[ProcessMemory]) -> int:
    """Counts no page twice, although ranks share their libraries, and a loader's workers share their dataset.

    The sum of PSS leaves out the part of the libraries that falls to the fork server and to other jobs. One process's
    RSS plus the others' USS leaves out what only those others share. So both can only be too low, and the higher wins.
    """
    most_shared = max((each.rss - each.uss for each in processes), default=0)
    return max(sum(each.pss for each in processes), most_shared + sum(each.uss for each in processes))


def peak_memory(sampled: int, rank_peaks: Sequence[int], inherited: int, seconds: float) -> int:
    """`rank_peaks` are the kernel's exact peaks of RSS. Each includes what the rank has `inherited` at the fork.

    They are added up only for a short job. Ranks of a longer job may have their peaks at different times, or all map
    one large file.
    """
    *others, largest = sorted(rank_peaks) or [0]
    growth_of_others = sum(max(0, peak - inherited) for peak in others) if seconds < _SHORT_JOB_S else 0
    return max(sampled, largest + growth_of_others)


class GpuSamples:
    """Only what the driver lists under the job's own process ids counts.

    In a container, an older driver lists the host's ids. Then nothing is recorded: a card's total may include others.
    """

    def __init__(self) -> None:
        self._fullest = 0, 0  # the job's peak on a card, and that card's size
        self._samples = 0
        self._cards: set[str] = set()
        self._seconds: Counter[str] = Counter()  # summed over the cards: "all", those "alone", and of those "busy"

    def add(self, loads: Iterable[cards.Load], pids: Collection[int], seconds: float) -> None:
        """`seconds` have passed since the last sample."""
        used = [load for load in loads if not load.memory_by_pid.keys().isdisjoint(pids)]
        self._samples += bool(used)
        for load in used:
            own = sum(size for pid, size in load.memory_by_pid.items() if pid in pids)
            self._fullest = max(self._fullest, (own, load.total_memory))
            self._cards.add(load.card)
            self._seconds.update({"all": seconds})
            is_alone = all(pid in pids for pid in load.memory_by_pid) and load.used_memory - own < _MOST_UNLISTED_MEMORY
            if is_alone and load.busy_percent is not None:
                self._seconds.update({"alone": seconds, "busy": seconds * load.busy_percent / 100})

    def summary(self) -> m.GpuUsage | None:
        (peak, size), seconds = self._fullest, self._seconds
        if not peak:
            return None
        knows_use = self._samples >= _FEWEST_GPU_SAMPLES and seconds["alone"] >= _LEAST_SHARE_ALONE * seconds["all"]
        use_percent = round(100 * seconds["busy"] / seconds["alone"]) if knows_use else None
        return m.GpuUsage(math.ceil(peak / _MB), size // _MB or None, use_percent, len(self._cards))


class UsageMeter:
    """Sends `Usage` whenever it has changed, so that the job keeps its figures if this node is lost."""

    def __init__(self, send: Callable[[m.Usage | ExtraOff], None]) -> None:
        self._send, self._started_at = send, time.monotonic()
        self._inherited = sys.maxsize  # while it is unknown, no rank counts as having grown beyond it
        with off_on_error(Extra.MEMORY, send):
            self._inherited = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT
        self._sampled, self._rank_peaks, self._gpu_samples = 0, list[int](), GpuSamples()
        self._gpu: m.GpuUsage | None = None
        self._sent: m.Usage | None = None
        self._sending = threading.Lock()
        self._has_ended = threading.Event()
        self._last_exit_at = math.inf

    def start(self, *, has_devices: bool) -> None:
        start_thread(self._repeat, Extra.MEMORY, self._sample_memory, _SHORT_JOB_S)
        if has_devices:  # on a thread of its own, since a call to the driver may never return
            start_thread(self._repeat, Extra.GPU_FIGURES, self._sample_gpus, _SHORTEST_PAUSE_S)

    def on_rank_exit(self, usage: resource.struct_rusage) -> None:
        self._rank_peaks.append(usage.ru_maxrss * _MAXRSS_UNIT)
        self._last_exit_at = time.monotonic()

    def finish(self) -> None:
        """Sends the last `Usage`, without waiting for a sample that is under way."""
        self._report(is_last=True)

    def _repeat(
        self, extra: Extra, sample: Callable[[list[psutil.Process], float], None], first_pause_s: float
    ) -> None:
        pause_s, last_at, last_cost_s = first_pause_s, self._started_at, 0.0
        while not self._has_ended.wait(pause_s):
            now, cpu_before_s = time.monotonic(), time.thread_time()
            try:
                sample(psutil.Process().children(recursive=True), now - last_at)
            except Exception as error:  # whatever the driver or /proc does, a figure is not worth failing the job for
                self._send(ExtraOff.after(extra, error))
                return
            self._report()
            cost_s = time.thread_time() - cpu_before_s
            by_age_s = min(max(_SHORTEST_PAUSE_S, (now - self._started_at) / 20), _LONGEST_PAUSE_S)
            # The lower of two costs, so that one slow sample, such as the first with its imports, causes no long gap.
            pause_s, last_at, last_cost_s = max(by_age_s, _PAUSE_PER_CPU_S * min(cost_s, last_cost_s)), now, cost_s

    def _sample_memory(self, processes: list[psutil.Process], _seconds: float) -> None:
        # A new peak is measured twice. If a process forks or exits while we read, its pages are counted twice.
        if (first := _read_memory(processes)) > self._sampled + _MB:
            self._sampled = max(self._sampled, min(first, _read_memory(processes)))

    def _sample_gpus(self, processes: list[psutil.Process], seconds: float) -> None:
        self._gpu_samples.add(cards.loads(), {each.pid for each in processes}, seconds)
        self._gpu = self._gpu_samples.summary()

    def _report(self, *, is_last: bool = False) -> None:
        with self._sending:
            if self._has_ended.is_set():
                return
            with off_on_error(Extra.MEMORY, self._send):
                seconds = self._last_exit_at - self._started_at
                peak = peak_memory(self._sampled, self._rank_peaks, self._inherited, seconds)
                if peak and (usage := m.Usage(math.ceil(peak / _MB), self._gpu)) != self._sent:
                    self._sent = usage
                    self._send(usage)
            if is_last:
                self._has_ended.set()


def _read_memory(processes: Iterable[psutil.Process]) -> int:
    found = []
    for process in processes:
        try:
            info = process.memory_full_info()
        except (psutil.Error, OSError):  # it has ended, or runs as another user
            continue
        found.append(ProcessMemory(info.rss, getattr(info, "pss", 0), info.uss))  # only Linux has PSS
    return memory_of_all(found)
