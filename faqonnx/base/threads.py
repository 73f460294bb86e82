"""Spreading small numpy jobs over the cores."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from faqonnx.base.machine import cores

Job = TypeVar("Job")
Result = TypeVar("Result")
_MAX_THREADS = 8  # beyond this they wait for the interpreter's lock


def in_threads(function: Callable[[Job], Result], jobs: Iterable[Job]) -> list[Result]:
    """Apply the function to each job in a pool of threads, and return the results in order.

    Each job gets one BLAS thread, so its result does not depend on the number of cores.
    """
    jobs = list(jobs)
    with one_blas_thread():
        return list((_pool(os.getpid()).map if len(jobs) > 1 else map)(function, jobs))


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread. Its idle threads spin for a while, and would take cores from ours and onnxruntime's."""
    with _blas("scipy.linalg" in sys.modules).limit(limits=1):
        yield


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return this process's pool. Each process needs its own, since a fork inherits no threads."""
    return ThreadPoolExecutor(min(cores(), _MAX_THREADS))


@cache
def _blas(has_scipy: bool) -> ThreadpoolController:
    """scipy brings a BLAS of its own, so the libraries are looked for again once it is loaded."""
    return ThreadpoolController().select(user_api="blas")
