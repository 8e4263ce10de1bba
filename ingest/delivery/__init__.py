"""Turns blocks into a trainer's batches. Blocks come in, and batches and a data state go out.

A *block* is the samples that one worker task makes, as columns. Blocks come from any `BlockSource`,
so nothing here imports Ray. A *position* is a sample's number in the plan, and the *data state* is
the set of positions that have been delivered, from which a run resumes.

    BlockSource --> batching.py --> collate.py --> prefetch.py --> reader.py --> the trainer
                    slices blocks   joins the      keeps a few     counts stats
                    into batches    slices         batches ready   and skips

transfer.py does the copies to the device, for only the next batch in the queue.

The steps up to the prefetch queue run in a background thread. A position counts as delivered only
when the trainer takes its batch (progress.py). Two public classes drive a `BatchReader`:

    batches.py   `Batches` iterates one Ray dataset once. If the user has added operators to that,
                 audit.py checks that the data state is still right.
    loader.py    `Loader` stands in for a DataLoader, over many epochs. They follow the plan
                 (planned_epochs.py, with epoch_progress.py) or a sampler (sampled_epochs.py).

For a loader on several ranks, rank.py finds this process's rank, progress_store.py shares each
rank's progress, nodes.py finds which ranks share a cache, and consistency.py checks that all ranks
have opened the same data.

sample_log/ records which batches each step had, from the receipts that receipts.py keeps.
meter.py has a reader's running totals, for monitors.
"""
