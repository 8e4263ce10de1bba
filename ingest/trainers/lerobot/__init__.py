"""`python -m ingest.trainers.lerobot FLAGS` is `lerobot-train FLAGS` on this loader.

In: LeRobot's training config, with one `LeRobotDataset` or a mixture. Out: the stock loader's
batches, and checkpoints whose processors repeat what the loader did to each robot's data.

    adapter     Patches the training script.
    releases    Hides the differences between LeRobot's releases.
    data        Builds the ingest config, and presents a mixture as one dataset.
    policies    What each policy type reads from a batch.
    batches     Makes the loader, and converts its batches.
    statistics  Computes the statistics of a mixture.
    robots      Describes how each dataset's stored features become streams.
    serving     Turns those descriptions into processor steps.
    verify      `--ingest.verify`.
"""
