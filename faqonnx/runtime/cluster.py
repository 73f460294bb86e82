"""A Dask cluster that runs jobs, watched so that its failure is an error and never a hang."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from typing import Any

from faqonnx.base.errors import InputError, blame

# All in seconds.
CONNECT_TIMEOUT = 10.0
ANSWER_TIMEOUT = 30.0  # a scheduler that is silent for so long counts as stopped
WORKER_TIMEOUT = 30.0  # time for a first worker to join, or for the last one to be restarted
_CLOSE_TIMEOUT = 2.0


class Cluster:
    """A connection to a scheduler. `payload` stands for the bytes that every job needs."""

    def __init__(self, address: str, client: Any, payload: bytes) -> None:
        self._address, self._client = address, client
        self.submit: Callable[..., Future[Any]] = self._talking()(client.get_executor(pure=False).submit)
        self._empty_since: float | None = None
        with self._talking():
            # As the result of a task, the payload is made again if the workers that hold it die.
            self.payload = client.submit(bytes, payload)

    def slots(self) -> int:
        """Return the number of jobs that can run at once. Raise InputError if the cluster can no longer finish any."""
        # Dask cancels every future when it loses the scheduler, even if another one then answers at that address.
        if self._client.status != "running" or self.payload.cancelled():
            raise _stopped(self._address)
        with self._talking():
            threads: int = sum(self._client.nthreads(callback_timeout=ANSWER_TIMEOUT).values())
        if threads:
            self._empty_since = None
        elif self._empty_since is None:
            self._empty_since = time.monotonic()
        elif time.monotonic() - self._empty_since > WORKER_TIMEOUT:
            raise InputError(
                f"The Dask scheduler {self._address} has had no workers for {WORKER_TIMEOUT:g} seconds."
                f" Start some with `dask worker {self._address}`, or leave out --scheduler, and run the command again."
            )
        return max(threads, 1)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a client that is closing raises many kinds, AttributeError among them
            if isinstance(error, OSError | CancelledError) or self._client.status != "running":
                raise _stopped(self._address) from error
            raise


@contextmanager
def connect(address: str, payload: bytes) -> Iterator[Cluster]:
    """Connect to the scheduler for the length of the block, and send it the bytes that every job needs."""
    import distributed

    dask: Any = distributed
    with blame(f"Cannot reach the Dask scheduler {address}", "Check the address.", OSError, ValueError):
        client = dask.Client(address, timeout=CONNECT_TIMEOUT, set_as_default=False)
    try:
        with blame(
            f"The cluster at {address} failed", "Check its workers, and run the command again.", dask.KilledWorker
        ):
            yield Cluster(address, client, payload)
    except CancelledError as error:
        raise _stopped(address) from error
    finally:
        with suppress(OSError):  # a scheduler that has stopped does not answer the farewell
            client.close(timeout=_CLOSE_TIMEOUT)


def _stopped(address: str) -> InputError:
    return InputError(
        f"The Dask scheduler {address} stopped, or no longer answers."
        " Start it again, or leave out --scheduler, and run the command again."
    )
