"""`python -m ingest.trainers.opentau FLAGS` is `opentau-train FLAGS` on this loader.

In: OpenTau's dataset mixture, which keeps its metadata and statistics. Out: the batches that its
DataLoader would return.

    adapter    Patches the training script.
    mixture    Opens the mixture, and builds the ingest config of the same datasets.
    loaders    Chooses the streams, and makes a loader.
    internals  Runs OpenTau's `__getitem__` on our reads. No other module uses its private names.
    verify     `--ingest.verify`.
"""
