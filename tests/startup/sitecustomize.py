"""Runs in every Python that the tests start. Ray starts hundreds, and they mostly import.

At its default threshold, the cycle collector takes a fifth of that time.
"""

import gc

gc.set_threshold(100_000)
