"""Jobs that look stuck for `SLOW_S` seconds, and then go on. Each must end as `done`."""

import asyncio
import contextlib
import ctypes
import multiprocessing
import os
import subprocess
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from datetime import timedelta
from multiprocessing.pool import ThreadPool

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from parts import SLOW_S, Regression, batch, case, loader, network, sharded_network, slow_work, trainer
from torch.nn.parallel import DistributedDataParallel

TIMEOUT = timedelta(seconds=SLOW_S)


@case(ranks=3)
def rank_0_evaluates_alone(rank):
    """The others wait in a barrier."""
    model = DistributedDataParallel(network())
    model(batch()).sum().backward()
    if rank == 0:
        model.module(batch())
        slow_work()
    dist.barrier()


@case()
def slow_loader(rank):
    """Rank 1 waits for its loader's worker, and rank 0 for rank 1's gradients."""
    model = DistributedDataParallel(network())
    for inputs in loader(
        num_workers=1, multiprocessing_context="fork", worker_init_fn=lambda _: rank == 1 and slow_work()
    ):
        model(inputs).sum().backward()


@case(ranks=3)
def overlapped_collectives(rank):
    """Ranks 0 and 1 start collectives in two groups in opposite orders, and wait for different ones. Rank 2 is late."""
    groups = [dist.new_group(), dist.new_group()]
    if rank == 2:
        slow_work()
    works = [dist.all_reduce(batch(), group=group, async_op=True) for group in groups[:: -1 if rank else 1]]
    for work in works:
        work.wait()


@case()
def collectives_outstanding_during_work(rank):
    """Each rank has started a collective that the other has not, but neither is waiting for it."""
    groups = [dist.new_group(), dist.new_group()]
    work = dist.all_reduce(batch(), group=groups[rank], async_op=True)
    slow_work()
    dist.all_reduce(batch(), group=groups[1 - rank])
    work.wait()


@case(ranks=4)
def subgroups(rank):
    """Three ranks wait in different collectives of two groups, and all because of rank 3."""
    pair, _ = dist.new_subgroups(group_size=2)
    if rank == 3:
        slow_work()
    dist.all_reduce(batch(), group=pair)
    dist.barrier()


@case()
def join_with_uneven_batches(rank):
    """Rank 0 has run out of batches, and `join` stands in for it while rank 1 goes on slowly."""
    model = DistributedDataParallel(network())
    with model.join():
        for step, inputs in enumerate(loader(batches=2 + 2 * rank)):
            loss = model(inputs).sum()
            if step == 3:
                slow_work()
            loss.backward()


@case(ranks=4)
def pipeline_with_a_slow_stage(rank):
    """Rank 0 waits in a send, rank 2 in a receive and rank 3 in a barrier."""
    for step in range(2 if rank < 3 else 0):
        if rank > 0:
            dist.recv(batch(), src=rank - 1)
        if (rank, step) == (1, 0):
            slow_work()
        if rank < 2:
            dist.send(batch(), dst=rank + 1)
    dist.barrier()


@case(ranks=3)
def server_receives_from_any_rank(rank):
    """Ranks 0 and 1 each wait in a receive that the other could serve, but rank 2 will."""
    if rank == 0:
        dist.recv(batch())
        dist.send(batch(), dst=1)
    elif rank == 1:
        dist.recv(batch(), src=0)
    else:
        slow_work()
        dist.send(batch(), dst=0)
    dist.barrier()


@case()
def slow_backward(rank):
    """Both ranks are inside `backward`: rank 0 waits for gradients, and rank 1 runs a slow hook."""
    loss = DistributedDataParallel(network())(batch()).sum()
    if rank == 1:
        loss.register_hook(lambda _: slow_work())
    loss.backward()
    dist.barrier()


@case()
def slow_communication_hook(rank):
    """Rank 1 is in `backward` while a thread of gloo runs its hook's callback, and rank 0 is in the next barrier."""

    def decompress(future):
        if rank == 1:
            slow_work()
        return future.value()[0]

    def hook(state, bucket):
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(decompress)

    model = DistributedDataParallel(network())
    model.register_comm_hook(None, hook)
    model(batch()).sum().backward()
    dist.barrier()


@case()
def thread_joins_a_collective_late(rank):
    """The main threads wait for each other in two groups, until a thread of rank 1 joins rank 0's collective."""
    side = dist.new_group()

    def report():
        slow_work()
        dist.all_reduce(batch(), group=side)

    if rank == 0:
        dist.all_reduce(batch(), group=side)
    else:
        threading.Thread(target=report, daemon=True).start()
    dist.barrier()


@case()
def timer_sends_late(rank):
    """Both main threads wait in a receive, and a timer's thread, idle until then, sends."""
    timer = threading.Timer(SLOW_S, dist.send, (batch(), 1 - rank))
    timer.start()
    dist.recv(batch(), src=1 - rank)
    timer.join()


@case()
def event_loop_sends_late(rank):
    """As with the timer, but the call is scheduled on an event loop in another thread."""
    loop = asyncio.new_event_loop()
    loop.call_later(SLOW_S, dist.send, batch(), 1 - rank)
    threading.Thread(target=loop.run_forever, daemon=True).start()
    dist.recv(batch(), src=1 - rank)
    dist.barrier()


def answer_late(rank, start):
    """Both main threads receive first. On rank 0, `start` takes a callback that sends, and has it called later."""
    if rank == 0:
        start(lambda _: dist.send(batch(), dst=1))
    dist.recv(batch(), src=1 - rank)
    if rank == 1:
        dist.send(batch(), dst=0)


@case()
def thread_pool_calls_back(rank):
    """Until the callback runs, no thread has a frame of the script or of torch."""
    with ThreadPoolExecutor(1) as pool:
        answer_late(rank, lambda send: pool.submit(time.sleep, SLOW_S).add_done_callback(send))


@case()
def process_pool_calls_back(rank):
    with ProcessPoolExecutor(1) as pool:
        answer_late(rank, lambda send: pool.submit(time.sleep, SLOW_S).add_done_callback(send))


@case()
def multiprocessing_pool_calls_back(rank):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        answer_late(rank, lambda send: pool.apply_async(time.sleep, [SLOW_S], callback=send))


@case()
def callback_joins_a_collective(rank):
    """The main threads wait for each other in two groups, until a pool's callback joins rank 0's barrier."""
    side = dist.new_group()
    with ThreadPool(1) as pool:
        if rank == 0:
            dist.barrier(side)
        else:
            pool.apply_async(time.sleep, [SLOW_S], callback=lambda _: dist.barrier(side))
        dist.all_reduce(batch())


@case(ranks=3)
def transfers_on_some_ranks_only(rank):
    """Rank 0 is in a slow callback of its second call, and rank 1, which made no transfer, in its own second call."""
    if rank == 0:
        dist.send(batch(), dst=2)
    elif rank == 2:
        dist.recv(batch(), src=0)
    else:
        time.sleep(3)  # so that rank 0 has added its callback before the all_reduce finishes
    dist.all_reduce(batch(), async_op=True).get_future().then(lambda _: rank == 0 and slow_work()).wait()
    dist.barrier()


@case()
def different_calls_time_out(rank):
    """The ranks make different calls in a group with a short timeout, and go on when those fail."""
    votes = dist.new_group(timeout=TIMEOUT)
    with contextlib.suppress(RuntimeError):
        dist.barrier(votes) if rank == 0 else dist.all_reduce(batch(), group=votes)
    dist.barrier()


@case(needs=["recorder"])
def call_left_in_a_destroyed_group(rank):
    """The second fold's group has the first one's name, and the same number for its first call."""
    if rank == 0:
        dist.all_reduce(batch(), async_op=True)
    dist.destroy_process_group()
    dist.init_process_group("gloo")
    if rank == 0:
        slow_work()
    dist.barrier()


@case()
def thread_waits_for_a_subprocess(rank):
    """As with the late thread, but this one waits without a timeout, for an upload in another process."""
    side = dist.new_group()

    def upload():
        subprocess.run(["sleep", str(SLOW_S)], check=True)
        dist.barrier(side)

    with ThreadPoolExecutor() as pool:
        pool.submit(upload) if rank == 1 else dist.barrier(side)
        dist.barrier()


@case()
def installed_thread_joins_late(rank):
    """As with the late thread, but its code is in site-packages, as a framework's is."""
    side, package = dist.new_group(), {"time": time, "dist": dist}
    source = f"def report(group): time.sleep({SLOW_S}); dist.barrier(group)"
    exec(compile(source, "/lab/site-packages/framework.py", "exec"), package)
    if rank == 0:
        dist.barrier(side)
    else:
        threading.Thread(target=package["report"], args=[side], daemon=True).start()
    dist.barrier()


@case()
def future_with_a_collective_outstanding(rank):
    """Rank 0 waits for a future that a pool's callback sets, with a collective started that rank 1 joins later."""
    side = dist.new_group()
    if rank == 0:
        work, scored = dist.all_reduce(batch(), group=side, async_op=True), torch.futures.Future()
        with ProcessPoolExecutor(1) as pool:
            pool.submit(time.sleep, SLOW_S).add_done_callback(scored.set_result)
            scored.wait()
    dist.barrier()
    work.wait() if rank == 0 else dist.all_reduce(batch(), group=side)


@case()
def asynchronous_checkpoint(rank):
    """Rank 0 waits for a checkpoint that rank 1's thread writes to a slow disk, while rank 1 is in a barrier."""

    class SlowDisk(dcp.FileSystemWriter):
        def write_data(self, plan, planner):
            if rank == 1:
                slow_work()
            return super().write_data(plan, planner)

    saved = dcp.async_save(network().state_dict(), storage_writer=SlowDisk("saved"), process_group=dist.new_group())
    if rank == 0:
        saved.result()
    dist.barrier()
    saved.result()


@case()
def wait_times_out(rank):
    """Rank 0 gives up its wait for a collective after a while, and serves the one that rank 1 is in."""
    side = dist.new_group()
    if rank == 0:
        work = dist.all_reduce(batch(), group=side, async_op=True)
        with contextlib.suppress(RuntimeError):
            work.wait(TIMEOUT)
    dist.barrier()
    work.wait() if rank == 0 else dist.all_reduce(batch(), group=side)


@case()
def group_times_out(rank):
    """Rank 0 asks for a vote in a group with a short timeout, and goes on without it."""
    votes = dist.new_group(timeout=TIMEOUT)
    if rank == 0:
        with contextlib.suppress(RuntimeError):
            dist.all_reduce(batch(), group=votes)
    dist.barrier()


@case()
def monitored_barrier_times_out(rank):
    """Rank 0 checks who is there, and goes on when the check fails."""
    side = dist.new_group()
    if rank == 0:
        with contextlib.suppress(RuntimeError):
            dist.monitored_barrier(side, timeout=TIMEOUT)
    dist.barrier()


@case()
def subprocess_with_a_collective_outstanding(rank):
    """Rank 0 waits for a scoring script, with a collective started that rank 1 joins only after the barrier."""
    side = dist.new_group()
    if rank == 0:
        work = dist.all_reduce(batch(), group=side, async_op=True)
        subprocess.run(["sleep", str(SLOW_S)], check=True)
    dist.barrier()
    work.wait() if rank == 0 else dist.all_reduce(batch(), group=side)


@case()
def rank_is_suspended(rank):
    """A debugger or a scheduler stops rank 1 inside a collective, which rank 0 then enters."""
    if rank == 1:
        pauser = subprocess.Popen(
            f"sleep 1; kill -STOP {os.getpid()}; sleep {SLOW_S}; kill -CONT {os.getpid()}", shell=True
        )
    else:
        time.sleep(3)
    dist.all_reduce(batch())
    dist.barrier()
    if rank == 1:
        pauser.wait()


@case()
def slow_native_call_holds_the_gil(rank):
    """No Python thread of rank 0 runs meanwhile. A signal would cut the call short, which the script would see."""
    if rank == 0:
        assert ctypes.PyDLL(None).sleep(SLOW_S) == 0, "a signal has interrupted the call"
    dist.barrier()


@case()
def slow_pickle_in_a_collective(rank):
    """Both ranks are inside `broadcast_object_list`, where rank 0 is still pickling."""

    class Large:
        def __reduce__(self):
            slow_work()
            return dict, ()

    dist.broadcast_object_list([Large()], src=0)


@case(ranks=3)
def late_for_a_new_group(rank):
    """Rank 0 waits in `new_group` for rank 1, and rank 2, which is no member, is already in the barrier."""
    if rank == 1:
        slow_work()
    dist.new_group([0, 1])
    dist.barrier()


@case(ranks=3)
def one_rank_has_returned(rank):
    """Rank 0's task is over, while the two others still work in a group of their own."""
    pair = dist.new_group([1, 2])
    if rank == 2:
        slow_work()
    if rank > 0:
        dist.all_reduce(batch(), group=pair)


@case(needs=["fully_shard"])
def fsdp_saves_slowly_on_rank_0(rank):
    """All ranks gather the weights and rank 0 writes them, while rank 1 waits in the next forward pass."""
    model = sharded_network()
    weights = [parameter.full_tensor() for parameter in model.parameters()]
    if rank == 0:
        slow_work()
        torch.save(weights, "weights.pt")
    model(batch()).sum().backward()


@case(forms_own_group=True)
def lightning_prepares_data_slowly(rank):
    """Lightning calls `prepare_data` on rank 0, and holds the others in a barrier."""

    class Model(Regression):
        def prepare_data(self):
            slow_work()

    trainer().fit(Model(), loader(batches=4))


@case(forms_own_group=True)
def accelerate_main_process_first(rank):
    """The main process fills a cache while the other waits."""
    accelerator = Accelerator(cpu=True)
    with accelerator.main_process_first():
        if accelerator.is_main_process:
            slow_work()
    accelerator.wait_for_everyone()
