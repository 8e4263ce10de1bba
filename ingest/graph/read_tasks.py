"""Divides an endless sequence of blocks among the finite read tasks that Ray Data requires.

Each read task of the source emits a range of tokens, which are numbered rows, one for each block.
Ray needs the list of all read tasks at the start, so their number is limited and each must emit
many tokens. But a token costs memory until it is used. So the first tasks emit few, and later ones
emit more as the run goes on.
"""

MAX_READ_TASKS = 512
MAX_TOKENS_PER_TASK = 1 << 17  # With these limits, a graph lasts for 26 million blocks.
_GROWTH = 0.025  # A task emits this fraction of the tokens that were emitted before it.
# Undocumented in Ray: its scheduler takes two outputs from a task in each step of 0.1 s. So a fast
# pool has to be fed by several read tasks at once. If Ray changes that, only speed is affected.
TOKENS_PER_TASK_PER_S = 20
MAX_CONCURRENT_TASKS = 12


def tokens_in_next_task(tokens_so_far: int, min_tokens: int) -> int:
    """Returns how many tokens the next read task emits, given how many all earlier ones did."""
    return min(MAX_TOKENS_PER_TASK, max(min_tokens, int(tokens_so_far * _GROWTH)))


def count_read_tasks(blocks: int | None, min_tokens: int) -> int:
    """Returns how many read tasks it takes to emit a token for each of `blocks` blocks.

    None stands for an unknown or endless number of blocks, which gets all the read tasks.
    """
    if blocks is None:
        return MAX_READ_TASKS
    tasks = tokens = 0
    while tokens < blocks:
        tasks, tokens = tasks + 1, tokens + tokens_in_next_task(tokens, min_tokens)
    return max(1, tasks)
