"""The rank of a one-rank job makes the `log_metrics` calls of the workers that it has spawned.

So steps and questions are counted in one place, and the supervisor sees an ordinary rank. If the job is pruned, the
workers leave in `log_metrics`, and the rank leaves where it waits for them in `mp.spawn`.
"""

import math
import os
import socket
import threading
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess

from ddp_launcher.compat.child_processes import before_each_start
from ddp_launcher.compat.import_hook import after_import
from ddp_launcher.compat.torch import spawn
from ddp_launcher.protocol import assert_never
from ddp_launcher.protocol import spawned as m
from ddp_launcher.rank.children import Inheritance, WayToRank
from ddp_launcher.rank.listener import start_hidden_thread
from ddp_launcher.rank.metrics.log import MetricsLog
from ddp_launcher.rank.metrics.pruning import JobPruned
from ddp_launcher.system.channel import Channel
from ddp_launcher.system.process import exists

_ANSWER_WAIT_S = 5  # for worker 0 to come to the call in which another worker waits
_UNTOLD_WAIT_S = 2  # for workers that never log to end by themselves, once the others have left


class SpawnedRelay:
    def __init__(self, log: MetricsLog, inheritance: Inheritance) -> None:
        self._log, self._inheritance = log, inheritance
        self._pid, self._opening = os.getpid(), threading.Lock()
        self._news = threading.Condition()
        self._worker_0: int | None = None  # its process id
        self._answered, self._pruned_at = 0, math.inf  # numbers of worker 0's questions
        self._told: set[int] = set()  # the workers that are leaving, by process id

    def install(self) -> None:
        """Nothing runs until the rank starts a process that may be a worker."""
        before_each_start(self._prepare)

    def _prepare(self, process: BaseProcess) -> None:
        # A data loader's or a pool's processes are daemons, and do not stand in for ranks.
        if os.getpid() != self._pid or (process.daemon and spawn.worker_index(process) is None):
            return
        with self._opening:
            if self._inheritance.way_to_rank is None:
                inside, rank_socket = socket.socketpair()
                for end in (inside, rank_socket):
                    end.setblocking(True)  # whatever the script has given to `socket.setdefaulttimeout`
                os.register_at_fork(after_in_child=inside.close)  # so a worker's call fails if this rank has ended
                self._inheritance.way_to_rank = WayToRank(rank_socket, self._log.plan, self._log.may_prune())
                after_import(spawn.MODULE, lambda module: spawn.after_each_join(module, self._leave_if_pruned))
                start_hidden_thread(self._accept, inside)
            if self._worker_0 and not exists(self._worker_0):  # the next workers count their questions from 1 again
                self._worker_0, self._answered = None, 0

    def _accept(self, inside: socket.socket) -> None:
        while descriptors := socket.recv_fds(inside, 1, 1)[1]:
            start_hidden_thread(self._serve, Channel(descriptors[0]))

    def _serve(self, worker: Channel[m.Answer, m.FromWorker]) -> None:
        try:
            if message := worker.receive():
                if (answer := self._answer(message)).is_pruned:
                    self._told.add(message.pid)
                worker.send(answer)
        finally:
            worker.hang_up()  # a child that the rank has forked meanwhile holds the connection too
            worker.close()

    def _answer(self, message: m.FromWorker) -> m.Answer:
        match message:
            case m.Log(pid, values, step, question):
                return self._for_worker_0(pid, question, lambda: self._log.log(values, step, question is not None))
            case m.Collect(_, batch):
                self._log.collect(batch)
                return m.Answer(is_pruned=False)
            case m.AskPruner(pid, values, asked_step, question):
                return self._for_worker_0(pid, question, lambda: self._log.ask_pruner(values, asked_step))
            case m.AwaitAnswer(_, awaited):
                with self._news:
                    is_in_time = self._news.wait_for(
                        lambda: self._answered >= awaited or awaited >= self._pruned_at, _ANSWER_WAIT_S
                    )
                    return m.Answer(is_pruned=awaited >= self._pruned_at, is_late=not is_in_time)
            case _:
                assert_never(message)

    def _for_worker_0(self, pid: int, question: int | None, call: Callable[[], None]) -> m.Answer:
        try:
            call()
            is_pruned = False
        except JobPruned:
            is_pruned = True
        with self._news:
            self._worker_0, self._answered = pid, question or self._answered
            self._pruned_at = min(self._pruned_at, self._answered if is_pruned else math.inf)
            self._news.notify_all()
        return m.Answer(is_pruned)

    def _leave_if_pruned(self, workers: list[BaseProcess]) -> None:
        """Otherwise the task would go on as if the training were complete, or fail over a worker's lost connection."""
        if not any(worker.pid in self._told for worker in workers):
            return
        for worker in workers:
            if worker.pid in self._told:  # it may be saving; the supervisor kills it after `grace_s`
                worker.join()
        deadline = time.monotonic() + _UNTOLD_WAIT_S
        for worker in workers:
            worker.join(None if worker.pid in self._told else max(0, deadline - time.monotonic()))
            worker.terminate()  # as `mp.spawn` does when a worker fails; no effect on one that has ended
        self._told.clear()
        raise JobPruned from None
