"""Hangs in which a call is only missing, so that it might yet come. Each must draw a notice, and be left running.

A comment such as `# stuck: 1` marks the line that the notice must give for that rank. `# awaited: 0` does too, and
says that the others wait for this rank.
"""

import ctypes
import queue
import threading
import time
from pathlib import Path

import torch.distributed as dist
from parts import batch, case, monitor, network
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


@case()
def waiting_rank_keeps_printing(rank):
    """Rank 1 waits for data, while a thread of rank 0 prints as a progress bar's does."""
    if rank == 1:
        queue.Queue().get()  # awaited: 1
    threading.Thread(target=monitor, daemon=True).start()
    dist.barrier()  # stuck: 0


@case()
def monitor_keeps_printing(rank):
    """Both ranks receive first, while a thread of each prints."""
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


@case()
def both_send_first(rank):
    """Two ranks swap tensors, and each sends before it receives."""
    dist.send(batch(), dst=1 - rank)  # stuck: 0, 1
    dist.recv(batch(), src=1 - rank)


@case(ranks=3)
def ring_receives_first(rank):
    """Every rank of a ring waits for its left neighbour before it sends to its right one."""
    dist.recv(batch(), src=(rank - 1) % 3)  # stuck: 0, 1, 2
    dist.send(batch(), dst=(rank + 1) % 3)


@case()
def both_wait_for_irecv(rank):
    """Two ranks swap tensors through handles, and each waits for its receive before it sends."""
    dist.irecv(batch(), src=1 - rank).wait()  # stuck: 0, 1
    dist.isend(batch(), dst=1 - rank).wait()


@case()
def pipeline_expects_one_batch_more(rank):
    """The stages of a pipeline disagree about the number of micro-batches."""
    for _ in range(3 + rank):
        if rank == 0:
            dist.send(batch(), dst=1)
        else:
            dist.recv(batch(), src=0)  # stuck: 1
    dist.barrier()  # stuck: 0


@case()
def new_group_on_rank_0_only(rank):
    """Only rank 0 makes the group that it wants for logging, and waits for the other member to connect."""
    if rank == 0:
        dist.new_group(backend="gloo")  # stuck: 0
    dist.barrier()  # stuck: 1


@case()
def two_groups_in_opposite_order(rank):
    """Both ranks reduce in both groups, but each begins with another group."""
    groups = [dist.new_group(), dist.new_group()]
    for group in groups if rank == 0 else reversed(groups):
        dist.all_reduce(batch(), group=group)  # stuck: 0, 1


@case(ranks=4)
def circle_of_groups(rank):
    """Three ranks each wait for the next in a group of two. No group has a mismatch, and rank 3 is innocent."""
    pairs = [dist.new_group([first, (first + 1) % 3]) for first in range(3)]
    if rank < 3:
        dist.all_reduce(batch(), group=pairs[rank])  # stuck: 0, 1, 2
        dist.all_reduce(batch(), group=pairs[rank - 1])
    dist.barrier()  # stuck: 3


@case(ranks=1, forms_own_group=True)
def single_rank_waits_for_a_queue(rank):
    """A job with no group waits for the result of a thread that has died."""
    queue.Queue().get()  # stuck: 0
