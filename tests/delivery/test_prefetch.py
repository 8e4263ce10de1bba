import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait

import pytest

from ingest.delivery.prefetch import Prefetcher

FOR_EVER = 600


def pausing(before, warm_up_s):
    """Counts to 10 at a depth of 4, and pauses after `before` items until the event is set."""
    resume = threading.Event()

    def items():
        yield from range(before)
        resume.wait()
        yield from range(before, 10)

    return Prefetcher(items(), 4, resume.set, warm_up_s), resume


def test_the_first_item_waits_for_a_full_queue_behind_it():
    prefetcher, resume = pausing(4, FOR_EVER)
    first = ThreadPoolExecutor(1).submit(next, prefetcher)
    assert not wait([first], timeout=0.2).done
    resume.set()
    assert [first.result(30), *(next(prefetcher) for _ in range(9))] == list(range(10))
    prefetcher.close()


@pytest.mark.parametrize(("before", "warm_up_s"), [(5, FOR_EVER), (2, 0.01)])
def test_the_warm_up_ends_when_the_queue_is_full_or_its_time_is_up(before, warm_up_s):
    prefetcher, _ = pausing(before, warm_up_s)
    assert [next(prefetcher) for _ in range(before)] == list(range(before))
    prefetcher.close()


def test_an_early_error_comes_after_its_items_with_no_warm_up():
    def items():
        yield 0
        raise OSError("gone")

    prefetcher = Prefetcher(items(), 4, lambda: None, FOR_EVER)
    assert next(prefetcher) == 0
    with pytest.raises(OSError, match="gone"):
        next(prefetcher)


def test_closing_wakes_a_consumer_in_another_thread():
    resume = threading.Event()

    def items():
        yield 0
        resume.wait()
        yield 1

    prefetcher = Prefetcher(items(), 4, resume.set, 0)
    assert next(prefetcher) == 0
    waiting = Future()
    threading.Thread(
        target=lambda: waiting.set_result(next(prefetcher, "end")), daemon=True
    ).start()
    assert not wait([waiting], timeout=0.2).done
    prefetcher.close()
    assert waiting.result(10) == "end"
