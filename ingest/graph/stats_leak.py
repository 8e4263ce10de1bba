"""Trims the statistics that Ray Data keeps of every block it has seen (ray-project/ray#66016).

Without this, an endless dataset leaks about 6 KB per block and operator. Ray has no public way to
drop them, so this file uses private names, and pyproject.toml caps Ray's version.
"""

from typing import Any

from ray.data import DataContext
from ray.data._internal.execution.execution_callback import ExecutionCallback

_KEPT_BLOCKS = 256


class _TrimStatistics(ExecutionCallback):
    def on_execution_step(self, executor: Any) -> None:
        """Drops each operator's older statistics. Ray calls it after every scheduler step."""
        for operator in executor._topology:
            del getattr(operator, "_output_blocks_stats", [])[:-_KEPT_BLOCKS]


def trim_statistics(context: DataContext) -> None:
    """Makes executions with this context keep the statistics of their latest blocks only."""
    callbacks = context.custom_execution_callback_classes
    if _TrimStatistics not in callbacks:
        context.custom_execution_callback_classes = [*callbacks, _TrimStatistics]
