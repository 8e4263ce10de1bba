import threading

from ingest.samples.decode_lock import DecodeLock


def later_block_is_read_first(lock, samples, before_the_earlier_is_read):
    """Returns the numbers of two blocks, in the order in which they got the lock."""
    order, is_read = [], threading.Event()

    def later():
        with lock.priority(7):
            is_read.set()
            with lock.hold(samples):
                order.append(7)

    thread = threading.Thread(target=later)
    with lock.priority(5):
        thread.start()
        is_read.wait()
        before_the_earlier_is_read(thread)
        with lock.hold(samples):
            order.append(5)
    thread.join()
    return order


def test_the_earlier_block_goes_first():
    assert later_block_is_read_first(DecodeLock(), 10_000, lambda later: later.join(0.05)) == [5, 7]


def test_a_read_that_is_stuck_is_overtaken():
    assert later_block_is_read_first(DecodeLock(), 1, lambda later: later.join(60)) == [7, 5]
