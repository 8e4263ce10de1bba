"""`python -m ingest.trainers.openpi [SCRIPT] ARGUMENTS` runs an openpi script on this loader.

In: openpi's `TrainConfig`. Out: its `(Observation, actions)` batches, for JAX or PyTorch, and the
statistics to normalise them with.

    adapter     Replaces openpi's `DataLoader`, and runs the script.
    data        Builds the ingest config and the chain of transforms.
    samples     Runs that chain in a worker.
    statistics  Chooses or computes the statistics.
    serving     Refuses what a served policy would not repeat.
    verify      `--ingest.verify`.
"""
