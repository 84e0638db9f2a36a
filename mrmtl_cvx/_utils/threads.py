"""Parallelism whose results do not depend on the thread count.

BLAS splits a long sum among its threads, so the last digits depend on their number, and over many iterations
those digits can lead to another stationary point. Large fits therefore limit BLAS to one thread, run their
own thread pool, and reduce its results in a fixed order.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from threading import Event, Lock, Thread
from typing import Any

from threadpoolctl import ThreadpoolController

MAX_WORKERS = 4  # More would contend for the GIL.

_pool: ContextVar[ThreadPoolExecutor | None] = ContextVar("pool", default=None)
_lock = Lock()
_process_limit = ExitStack()
_reference_count = 0


@cache
def _get_controller() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  It loads a second BLAS library.

    return ThreadpoolController().select(user_api="blas")


def _set_blas_limit() -> Any:
    return _get_controller().limit(limits=1)


def _acquire_process_limit() -> None:
    """Limit BLAS until `_process_limit` is closed, from a dedicated thread.

    threadpoolctl lets only the thread that set OpenBLAS's process-wide limit restore it, and concurrent
    fits end in any order.
    """
    acquired = Event()
    released = Event()

    def run_owner() -> None:
        with _set_blas_limit():
            acquired.set()
            released.wait()

    owner = Thread(target=run_owner, daemon=True)
    owner.start()
    _process_limit.callback(owner.join)
    _process_limit.callback(released.set)
    acquired.wait()


@contextmanager
def limit_blas_threads() -> Iterator[int]:
    """Limit BLAS to one thread. Yield its previous thread count, or 1 if it is already limited."""
    global _reference_count
    with _lock:
        thread_count = 1
        if not _reference_count:
            # Not the minimum: SCS bundles a library that always has one thread.
            thread_count = max((library["num_threads"] for library in _get_controller().info()), default=1)
        if thread_count > 1:
            _acquire_process_limit()
        _reference_count += 1
    try:
        with _set_blas_limit():  # The limit of MKL, and of OpenBLAS with OpenMP, is per thread.
            yield thread_count
    finally:
        with _lock:
            _reference_count -= 1
            if not _reference_count:
                _process_limit.close()


@contextmanager
def use_thread_pool() -> Iterator[None]:
    """Run `map_in_order` on as many threads as BLAS would have used."""
    with (
        limit_blas_threads() as thread_count,
        ThreadPoolExecutor(min(thread_count, MAX_WORKERS), initializer=_set_blas_limit) as pool,
        _pool.set(pool if thread_count > 1 else _pool.get()),
    ):
        yield


def map_in_order[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, but parallel inside `use_thread_pool`."""
    pool = _pool.get()
    return pool.map(function, items) if pool else map(function, items)
