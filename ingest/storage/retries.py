"""The one policy for trying a read or a write of remote storage again."""

import tenacity

from ingest.errors import StorageError


def retrying(seconds: float) -> tenacity.Retrying:
    """Calls a function again while storage fails, with growing waits, for so many seconds.

    Args:
        seconds: When to give up, and to raise the last failure.

    Returns:
        A callable that takes the function, and then its arguments.
    """
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type((StorageError, OSError)),
        wait=tenacity.wait_random_exponential(0.2, max=5),
        stop=tenacity.stop_after_delay(seconds),
        reraise=True,
    )
