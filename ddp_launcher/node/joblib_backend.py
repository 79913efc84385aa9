"""Running tasks in joblib workers, for a pool whose size the coordinator decides.

joblib's own backends fall back to running in the caller when they get no semaphore, as with a full /dev/shm or
JOBLIB_MULTIPROCESSING=0. Workers only start and watch processes, so a thread for each task is all that they need.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from ddp_launcher.system.threads import start_thread

_variables = set(os.environ)
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", ".*joblib will operate in serial mode")
    from joblib import Parallel, delayed
    from joblib.externals.loky import cpu_count
    from joblib.parallel import ParallelBackendBase
for _name in os.environ.keys() - _variables:  # joblib's import sets one, which the caller and the ranks should not get
    del os.environ[_name]

Result = TypeVar("Result")


def count_cores() -> int:
    """The cores that we may use, by affinity and the container's quota.

    `joblib.cpu_count` would say 1 wherever it gets no semaphore.
    """
    return int(cpu_count())


def start_task(task: Callable[[], Result], on_done: Callable[[Callable[[], Result]], None]) -> None:
    """Returns at once. The worker calls `on_done` with a function that returns the result, or raises the error."""

    def get_result() -> Result:
        (result,) = results
        return result

    # One call for each task: a call takes its tasks in batches, and would wait for those that have yet to come.
    backend = ThreadPerTaskBackend(lambda: on_done(get_result))
    results: Iterator[Result] = Parallel(backend=backend, batch_size=1, return_as="generator")([delayed(task)()])


class ThreadPerTaskBackend(ParallelBackendBase):  # type: ignore[misc]
    supports_retrieve_callback = supports_sharedmem = uses_threads = True

    def __init__(self, on_done: Callable[[], None]) -> None:
        super().__init__(nesting_level=0)
        self._on_done = on_done

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        return 2  # with 1, joblib would run the task in the caller

    def submit(self, func: Callable[[], Any], callback: Callable[[Future[Any]], None]) -> Future[Any]:
        future: Future[Any] = Future()

        def work() -> None:
            try:
                future.set_result(func())
            except BaseException as error:
                future.set_exception(error)
            callback(future)
            self._on_done()

        start_thread(work)
        return future

    apply_async = submit  # its name in joblib 1.4

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()
