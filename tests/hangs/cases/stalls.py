"""Hangs that cannot be told from slow work. Each job must draw one notice, and run until it is cancelled.

A comment such as `# stuck: 1` marks the line that the notice must give for that rank. `# awaited: 0` does too, and
says that the others wait for this rank.
"""

import ctypes
import queue
import threading
import time
from pathlib import Path

import torch.distributed as dist
from parts import batch, case, network
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset


class Stream(IterableDataset):
    def __init__(self, dries_up):
        self.dries_up = dries_up

    def __iter__(self):
        yield batch()
        if self.dries_up:
            queue.Queue().get()
        yield batch()


@case(needs=["recorder"])
def loader_never_yields(rank):
    """The loader's worker on rank 1 waits for data that never comes."""
    model = DistributedDataParallel(network())
    for inputs in DataLoader(Stream(dries_up=rank == 1), batch_size=None, num_workers=1):  # awaited: 1
        model(inputs).sum().backward()  # stuck: 0


@case(ranks=3)
def polls_for_a_file(rank):
    """Rank 2 waits for a file that rank 0 has written under another name."""
    if rank == 0:
        Path("vocabulary.done").touch()
    while rank == 2 and not Path("vocab.done").exists():
        time.sleep(5)  # awaited: 2
    dist.barrier()  # stuck: 0, 1


@case()
def native_call_holds_the_gil(rank):
    """A C library on rank 0 locks a mutex twice and keeps the GIL, so no Python thread of that rank can answer."""
    if rank == 0:
        library, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
        library.pthread_mutex_lock(mutex)
        library.pthread_mutex_lock(mutex)  # awaited: 0
    dist.barrier()  # stuck: 1


@case(forms_own_group=True)
def one_rank_never_joins(rank):
    """Rank 1 waits for a download before the group is formed."""
    if rank == 1:
        queue.Queue().get()  # awaited: 1
    dist.init_process_group("gloo")  # stuck: 0


def monitor():
    while True:
        print("memory: fine")
        time.sleep(1)


@case()
def waiting_rank_keeps_printing(rank):
    """Rank 1 waits for data, while a thread of rank 0 prints as a progress bar's does."""
    if rank == 1:
        queue.Queue().get()  # awaited: 1
    threading.Thread(target=monitor, daemon=True).start()
    dist.barrier()  # stuck: 0


@case()
def monitor_keeps_printing(rank):
    """Both ranks receive first. A thread of the script might yet send, but it only prints."""
    threading.Thread(target=monitor, daemon=True).start()
    dist.recv(batch(), src=1 - rank)  # stuck: 0, 1


@case()
def one_rank_never_joins_again(rank):
    """Each fold forms the group anew, and rank 1 does not come to the second."""
    dist.barrier()
    dist.destroy_process_group()
    if rank == 1:
        queue.Queue().get()  # awaited: 1
    dist.init_process_group("gloo")  # stuck: 0


@case(ranks=1, forms_own_group=True)
def single_rank_waits_for_a_queue(rank):
    """A job with no group waits for the result of a thread that has died."""
    queue.Queue().get()  # stuck: 0
