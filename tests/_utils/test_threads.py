"""BLAS thread limits, both process-wide and per thread."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from threadpoolctl import ThreadpoolController

from mrmtl_cvx._utils import threads


class ThreadLocalLibrary(threading.local):
    """A BLAS library whose limit applies to the calling thread only, as MKL's does."""

    num_threads = 3
    user_api = "blas"
    prefix = filepath = "mock"

    def set_num_threads(self, count):
        self.num_threads = count

    def info(self, *arguments, **options):
        return {"num_threads": self.num_threads}


def test_thread_local_limit_reaches_workers(monkeypatch):
    library = ThreadLocalLibrary()
    controller = ThreadpoolController._from_controllers([library])
    monkeypatch.setattr(threads, "_get_controller", lambda: controller)
    with threads.use_thread_pool():
        results = list(threads.map_in_order(lambda _: (threading.get_ident(), library.num_threads), range(9)))
        assert library.num_threads == 1
    assert all(thread != threading.get_ident() and count == 1 for thread, count in results)
    assert library.num_threads == 3


def test_overlapping_limits_are_restored():
    controller = threads._get_controller()

    def get_thread_counts():
        return [library["num_threads"] for library in controller.info()]

    # Each change is made by a thread that then exits, so that no thread keeps control of OpenBLAS.
    with ThreadPoolExecutor(1) as executor:
        original = executor.submit(controller.limit, limits=2).result()
    counts_before = get_thread_counts()
    first = ExitStack()
    second = ExitStack()
    with ThreadPoolExecutor(1) as first_thread, ThreadPoolExecutor(1) as second_thread:
        first_thread.submit(first.enter_context, threads.limit_blas_threads()).result()
        second_thread.submit(second.enter_context, threads.limit_blas_threads()).result()
        first_thread.submit(first.close).result()
        counts_inside = second_thread.submit(get_thread_counts).result()
        second_thread.submit(second.close).result()
        counts_after = get_thread_counts()
    with ThreadPoolExecutor(1) as executor:
        executor.submit(original.restore_original_limits).result()
    assert set(counts_inside) <= {1}
    assert counts_after == counts_before
