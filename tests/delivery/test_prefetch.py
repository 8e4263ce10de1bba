import _thread
import threading
from concurrent.futures import Future, wait

import pytest

from ingest.delivery.prefetch import Prefetcher
from ingest.samples.demand import Demand
from tests.support import wait_until


def prefetch(items, interrupt=lambda: None, demand=None):
    return Prefetcher(items, lambda ready: len(ready) < 4, interrupt, demand or Demand())


def test_only_a_wait_on_an_empty_queue_counts_as_demand():
    demand = Demand()

    def items():
        assert demand.next_waiter() is threading.main_thread()
        yield from range(3)

    prefetcher = prefetch(items(), demand=demand)
    assert next(prefetcher) == 0
    wait_until(lambda: prefetcher.depth == 2)
    waited_s = demand.wait_s
    assert [next(prefetcher), next(prefetcher)] == [1, 2] and demand.wait_s == waited_s > 0


def test_an_interrupt_that_does_not_wake_the_wait_is_still_raised():
    demand, resume = Demand(), threading.Event()

    def items():
        demand.next_waiter()
        resume.wait(0.1)
        _thread.interrupt_main()  # Like a signal just before the wait, this only sets a flag.
        yield resume.wait(30)

    prefetcher = prefetch(items(), demand=demand)
    with pytest.raises(KeyboardInterrupt):
        next(prefetcher)
    resume.set()
    assert prefetcher.was_interrupted and next(prefetcher) is True


def test_an_error_comes_after_its_items():
    def items():
        yield 0
        raise OSError("gone")

    prefetcher = prefetch(items())
    assert next(prefetcher) == 0
    with pytest.raises(OSError, match="gone"):
        next(prefetcher)


def test_closing_wakes_a_consumer_in_another_thread():
    resume = threading.Event()

    def items():
        yield 0
        resume.wait()
        yield 1

    prefetcher = prefetch(items(), resume.set)
    assert next(prefetcher) == 0
    waiting = Future()
    threading.Thread(
        target=lambda: waiting.set_result(next(prefetcher, "end")), daemon=True
    ).start()
    assert not wait([waiting], timeout=0.2).done
    prefetcher.close()
    assert waiting.result(10) == "end"
