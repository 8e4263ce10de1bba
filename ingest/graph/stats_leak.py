"""Trims the statistics that Ray Data keeps of every block it has seen (ray-project/ray#66016).

It uses private names of Ray, and is optional: where they have moved, a run grows by
about 6 KB a block and operator, and says so once.
"""

import functools
import logging
from typing import Any

from ray.data import DataContext

logger = logging.getLogger("ingest")
_KEPT = 256

try:
    from ray.data._internal.execution.execution_callback import ExecutionCallback
except ImportError:
    ExecutionCallback = object


class Trimmer(ExecutionCallback):
    def on_execution_step(self, executor: Any) -> None:
        operators = getattr(executor, "_topology", None) or ()
        lists = [op._output_blocks_stats for op in operators if hasattr(op, "_output_blocks_stats")]
        for statistics in lists:
            del statistics[:-_KEPT]
        if not lists:
            _warn()


def trim_statistics(context: DataContext) -> None:
    callbacks = getattr(context, "custom_execution_callback_classes", None)
    if callbacks is None or not hasattr(ExecutionCallback, "on_execution_step"):
        _warn()
    elif Trimmer not in callbacks:
        context.custom_execution_callback_classes = [*callbacks, Trimmer]


@functools.cache
def _warn() -> None:
    logger.warning(
        "Warning: With this release of Ray, a stream's memory may grow by about 12 KB a block. "
        "Samples are not affected. Upgrade ingest, or use Ray 2.60 or 2.61."
    )
