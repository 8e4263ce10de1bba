"""`python -m ingest.trainers.groot FLAGS` runs Isaac-GR00T's `launch_finetune.py` on this loader.

In: GR00T's `Config`, with the modalities of one embodiment. Out: the batches of its collator, and
the statistics for its processor.

    adapter     Patches GR00T, and runs the script.
    data        Builds an ingest config that delivers what GR00T's loader would.
    batches     Runs the processor and the collator in the workers.
    statistics  Computes and merges the statistics.
    stock       Opens the stock loader, for `--ingest.verify` and `--ingest.bench`.
"""
