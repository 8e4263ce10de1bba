import threading

from ingest.samples.turns import Turns


def later_block_is_read_first(turns, samples, before_the_earlier_is_read):
    """The places of two blocks, in the order in which they had their turns."""
    order, is_read = [], threading.Event()

    def later():
        with turns.in_line(7):
            is_read.set()
            with turns.take(samples):
                order.append(7)

    thread = threading.Thread(target=later)
    with turns.in_line(5):
        thread.start()
        is_read.wait()
        before_the_earlier_is_read(thread)
        with turns.take(samples):
            order.append(5)
    thread.join()
    return order


def test_the_earlier_block_goes_first():
    assert later_block_is_read_first(Turns(), 10_000, lambda later: later.join(0.05)) == [5, 7]


def test_a_read_that_is_stuck_is_overtaken():
    assert later_block_is_read_first(Turns(), 1, lambda later: later.join(60)) == [7, 5]
