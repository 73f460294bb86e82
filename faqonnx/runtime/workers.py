"""Running many jobs on local processes or on a Dask cluster, behind one interface."""

import os
import pickle
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

from faqonnx.base import machine
from faqonnx.base.errors import InputError, blame, require_extra
from faqonnx.runtime.cluster import connect

Shared = TypeVar("Shared")
Job = TypeVar("Job")
Outcome = TypeVar("Outcome")

_POLL_SECONDS = 0.5  # how often a cluster's health is checked while no job ends
_worker = threading.local()  # a Dask worker may run jobs on several threads
_local_payload = b""


@dataclass(frozen=True)
class Workers:
    """Says where jobs run: in local processes, or on a Dask cluster."""

    count: int | None = None  # local processes; by default one for each core
    scheduler: str | None = None  # a Dask scheduler's address, in place of local processes
    patience: float = 0  # by default, work in this process for so many seconds first: starting others takes some

    def __post_init__(self) -> None:
        if self.count is not None and self.count < 1:
            raise InputError(f"{self.count} workers can do nothing. Give 1 or more.")
        if self.scheduler and self.count:
            raise InputError("--workers counts local processes, and a Dask scheduler has its own. Give one of the two.")
        if self.scheduler:
            require_extra("distributed", "cluster")

    def run(self, function: Callable[[Shared, Job], Outcome], shared: Shared, jobs: Iterable[Job]) -> Iterator[Outcome]:
        """Yield the jobs' outcomes as they come. `shared` travels to each worker once, and may keep caches there.

        Jobs are drawn only as workers have room for them, and nothing passes through a file.
        """
        jobs, count = iter(jobs), self.count or machine.cores()
        deadline = time.monotonic() + (0 if self.count or self.scheduler else self.patience)
        while time.monotonic() < deadline and (next_job := list(islice(jobs, 1))):
            yield function(shared, next_job[0])
        first = list(islice(jobs, count))
        if not first or (len(first) == 1 and not self.scheduler):
            yield from (function(shared, job) for some in (first, jobs) for job in some)
            return
        remedy = "Give --workers 1, or let your own functions open their files and connections when they are called."
        with blame("The work cannot be sent to other processes", remedy, pickle.PicklingError, TypeError):
            payload = pickle.dumps(shared)
        with connect(self.scheduler, payload) if self.scheduler else _local_pool(len(first), payload) as pool:
            waiting = (pool.submit(_work, function, pool.payload, job) for some in (first, jobs) for job in some)
            running: set[Future[Outcome]] = set()
            while running := running | set(islice(waiting, max(pool.slots() + 1 - len(running), 0))):
                done, running = wait(running, timeout=_POLL_SECONDS, return_when=FIRST_COMPLETED)
                # Finished work goes out first, so that the caller can store it before a failure ends the run.
                for future in sorted(done, key=lambda each: each.cancelled() or each.exception() is not None):
                    yield future.result()


@dataclass(frozen=True)
class _LocalPool:
    """Local processes, with the interface of a `Cluster`."""

    submit: Callable[..., Future[Any]]
    slots: Callable[[], int]
    payload: None = None  # each process is given it when it starts


@contextmanager
def _local_pool(count: int, payload: bytes) -> Iterator[_LocalPool]:
    from loky import ProcessPoolExecutor  # unlike multiprocessing's, it does not run the user's script again

    # A worker keeps sessions and activations between jobs. loky would take that for a leak, and restart it.
    keep_alive = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
    executor = ProcessPoolExecutor(count, initializer=_start_local, initargs=(payload, os.getpid()), env=keep_alive)
    try:
        with blame(
            "A worker died", "Check the memory, use fewer --workers, and run the command again.", BrokenExecutor
        ):
            yield _LocalPool(executor.submit, slots=lambda: count)
    finally:
        executor.shutdown(kill_workers=True)


def _start_local(payload: bytes, parent: int) -> None:
    global _local_payload
    _local_payload = payload

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _work(function: Callable[[Any, Job], Outcome], payload: bytes | None, job: Job) -> Outcome:
    payload = payload or _local_payload
    if getattr(_worker, "payload", None) != payload:
        machine.use_one_core()
        _worker.shared, _worker.payload = pickle.loads(payload), payload
        threadpool_limits(1)
    return function(_worker.shared, job)
