"""Runs the loader on Ray Data. A `Pipeline` and a rank's `Work` come in, and blocks go out.

A *block* is the samples that one worker task makes, as columns. A *graph* is a Ray dataset of two
operators, a source and a pool of worker actors, with a coordinator actor beside them:

    source --tokens--> workers --blocks--> consumer (the trainer's process)
       |                  |                   |
       +------------- coordinator ------------+

A *token* is a numbered row that causes one worker task. One block travels like this:

1. The source (`source.py`) asks the coordinator for more tokens. The coordinator (`coordinator.py`)
   answers only when the workers are running short, which keeps an endless dataset bounded.
2. Ray Data hands a token to a worker (`worker.py`). The worker asks the coordinator which block to
   make for it, reads and decodes that block, and returns it as an Arrow table (`tables.py`).
3. The consumer (`execution.py`) takes the table from Ray, and passes the block to `delivery/`. It
   also polls the coordinator for skipped samples, errors and stalls.

The trainer does not wait for all that to start. Its own process makes the first blocks, and the
graph takes over once its workers are up (`takeover.py`).

The other modules:

    loader.py, stream.py, batches.py, data_config.py   The public functions of those names.
    open_mixture.py `OpenMixture`, which does the same for datasets that are opened only once.
    build.py        Builds the Ray dataset.
    owned.py        Starts and controls a graph that only this process reads.
    growth.py       Decides when the pool grows, which pool_internals.py makes Ray do.
    survey.py       Chooses the home nodes of Ray Train's ranks, and asks what they have cached.
    origin.py       Records in a dataset which graph it was built from.
    tracker.py      The coordinator's record of queued, in-flight and finished blocks.
    read_tasks.py   How many tokens each read task of the source emits.
    messages.py     The arguments and results of calls to the coordinator.
    metrics.py      Publishes a loader's counters through Ray's metrics.
    stats_leak.py   A workaround for a memory leak in Ray Data.
    cluster/        Starts or joins Ray, and sizes the pool.
"""
