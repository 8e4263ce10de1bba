"""Gets a benchmark past a loader's start, during which the caller's process makes the blocks."""

import time

_TAKING_S, _PAUSE_S, _TIMEOUT_S = 0.2, 0.8, 300


def until_takeover(loader, batches):
    """Yields the batches of `loader` that come before its workers have taken over.

    It pauses for most of the time. Ray runs its workers at a low priority, so on few cores a
    consumer that never pauses can keep them from starting.
    """
    started_at = resumed_at = time.monotonic()
    for batch in batches:
        yield batch
        if loader.workers:
            return
        if time.monotonic() - started_at > _TIMEOUT_S:
            raise RuntimeError(f"The workers have not taken over after {_TIMEOUT_S} s.")
        if time.monotonic() - resumed_at > _TAKING_S:
            time.sleep(_PAUSE_S)
            resumed_at = time.monotonic()
    raise RuntimeError("The batches ended before the workers took over. Use more episodes.")


def skip_to_takeover(loader, batches):
    """Takes batches of `loader` until its workers have taken over."""
    for _ in until_takeover(loader, batches):
        pass
