"""`log_metrics` in a worker that a one-rank job has spawned. The rank's side is in spawned_relay.py.

The workers stand in for ranks: worker 0's values count, and all that log the pruner's metric leave in the same call.
"""

import contextlib
import itertools
import multiprocessing.util
import os
import socket
import sys
from collections.abc import Mapping
from typing import Any

from ddp_launcher.compat.torch.spawn import worker_index
from ddp_launcher.compat.torch.store_hooks import StoreHooks
from ddp_launcher.protocol import spawned as m
from ddp_launcher.protocol.metrics import Batch
from ddp_launcher.rank.children import WayToRank
from ddp_launcher.rank.metrics import values as metric_values
from ddp_launcher.rank.metrics.collector import Collector
from ddp_launcher.rank.metrics.pruning import JobPruned
from ddp_launcher.system.channel import Channel
from ddp_launcher.system.extras import ExtraOff

# After so many late answers in a row, this worker's calls do not match worker 0's, and it stops asking.
_MOST_MISSES = 3


class WorkerLog:
    def __init__(self, way: WayToRank, stores: StoreHooks) -> None:
        self.pid = os.getpid()
        self._way, self._stores = way, stores
        self._questions, self._misses, self._is_leaving = itertools.count(1), 0, False
        self.collector = Collector(
            way.plan,
            may_prune=lambda: way.may_prune,
            is_rank_0=lambda: self.number == 0,
            send=self._collect,
            ask_pruner=self.ask_pruner,
        )
        multiprocessing.util.Finalize(None, self.collector.finish, exitpriority=0)  # a forked worker skips `atexit`

    @property
    def number(self) -> int | None:
        """Its rank among the workers. None for a child that has none, such as a data loader's."""
        rank, size = self._stores.own_group or (None, 0)
        index = worker_index(multiprocessing.current_process())
        return rank if size > 1 or index is None else index

    def log(self, metrics: Mapping[str, Any], step: int | None, asks_pruner: bool = True) -> None:
        is_question = asks_pruner and isinstance(metrics, Mapping) and self._way.plan.watched_metric in metrics
        question = next(self._questions) if is_question else None
        if self.number == 0:
            self._call(m.Log(self.pid, metric_values.checked(metrics), metric_values.checked_step(step), question))
        elif question:
            self._await_answer(question)

    def ask_pruner(self, metrics: Mapping[str, Any], step: int) -> None:
        if (name := self._way.plan.watched_metric) is None or name not in metrics:
            return
        if self.number == 0:
            self._call(m.AskPruner(self.pid, metric_values.checked({name: metrics[name]}), step, next(self._questions)))
        else:
            self._await_answer(next(self._questions))

    def _collect(self, batch: Batch | ExtraOff) -> None:
        with contextlib.suppress(OSError):  # as at the limit of open files; an extra must not fail the worker
            self._call(m.Collect(self.pid, batch))

    def _await_answer(self, question: int) -> None:
        if self._misses < _MOST_MISSES:
            self._misses = self._misses + 1 if self._call(m.AwaitAnswer(self.pid, question)).is_late else 0

    def _call(self, message: m.FromWorker) -> m.Answer:
        """Always waits for the rank's answer. Otherwise the rank might end before it has passed on the last values."""
        ours, theirs = Channel[m.FromWorker, m.Answer].pair()
        try:
            socket.send_fds(self._way.rank_socket, [b"."], [theirs.fileno()])
            theirs.close()
            ours.send(message)
            answer = ours.receive() or m.Answer(is_pruned=False)
        except ConnectionError:  # the rank has ended, and this worker is about to be stopped
            answer = m.Answer(is_pruned=False)
        finally:
            ours.close()
        if answer.is_pruned and not (self._is_leaving and sys.exc_info()[1]):  # not again in a `finally` block
            self._is_leaving = True
            raise JobPruned
        return answer
