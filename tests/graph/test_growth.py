"""The pool's growth, in a simulation of workers and a trainer."""

import pytest

from ingest.graph.growth import PoolSizer, Reading

STEP_S, START_S = 0.1, 5.0


def final_size(needed, max_size=191, block_s=1.0, ceiling=float("inf"), seconds=600):
    """Returns the pool's size after a trainer that needs so many workers has run for a while.

    `needed` may be a function of time. `ceiling` caps the blocks per second, as slow storage would.
    """
    sizer, running, up_at = PoolSizer(2), 2, None
    made = queued = wait_s = 0.0
    for step in range(int(seconds / STEP_S)):
        now = step * STEP_S
        if running < sizer.size:
            up_at = up_at or now + START_S
            if now >= up_at:
                running, up_at = sizer.size, None
        wanted = (needed(now) if callable(needed) else needed) / block_s * STEP_S
        new = min(min(running / block_s, ceiling) * STEP_S, 6 * running - queued)
        taken = min(wanted, queued + new)
        made, queued, wait_s = (
            made + new,
            queued + new - taken,
            wait_s + STEP_S * (1 - taken / wanted),
        )
        sizer.update(Reading(now, wait_s, int(made)), running, lambda: max_size)
    return sizer.size


@pytest.mark.parametrize("block_s", [0.1, 1, 30])
@pytest.mark.parametrize("needed", [0.5, 1.9, 2.2, 5, 16, 60])
def test_it_grows_until_the_trainer_stops_waiting_and_no_further(needed, block_s):
    assert needed <= final_size(needed, block_s=block_s) <= max(2, 1.25 * needed + 1)


def test_it_serves_a_fast_trainer_within_a_minute_and_stays_within_its_limit():
    assert final_size(100, seconds=60) >= 100
    assert final_size(1000) == 191 and final_size(1000, max_size=3) == 3


def test_it_grows_later_if_the_trainer_speeds_up():
    assert 16 <= final_size(lambda now: 1 if now < 300 else 16) <= 21


def test_it_stops_when_more_workers_do_not_help():
    assert final_size(1000, ceiling=1.5) == 8


def test_a_wait_at_the_start_of_each_epoch_is_no_reason_to_grow():
    sizer = PoolSizer(2)
    for step in range(10_000):
        epochs, within = divmod(step * STEP_S, 20.3)
        sizer.update(Reading(step * STEP_S, epochs + min(within, 1), step), 2, lambda: 191)
    assert sizer.size == 2
