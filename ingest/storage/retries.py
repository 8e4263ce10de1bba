"""The retry policy for reads and writes of remote storage."""

import tenacity

from ingest.errors import StorageError


def retrying(seconds: float) -> tenacity.Retrying:
    """Makes a policy that retries on `StorageError` and `OSError`, with exponential backoff.

    Args:
        seconds: The time after which it gives up, and raises the last error.

    Returns:
        A callable that takes the function, and then its arguments.
    """
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type((StorageError, OSError)),
        wait=tenacity.wait_random_exponential(0.2, max=5),
        stop=tenacity.stop_after_delay(seconds),
        reraise=True,
    )
