"""The launchers, which run other projects' training scripts on this loader.

In: a trainer's usual command line, plus `--ingest.*` flags. Out: batches in the form of that
trainer's stock loader, and checkpoints that also hold the data state. Only public names of `ingest`
are used here.

`lerobot`, `openpi`, `opentau` and `groot` each patch one trainer. They share these modules:

    launcher     The entry point, and the checks that a trainer's release is compatible.
    options      The `--ingest.*` flags, and their copy in a checkpoint.
    settings     Builds the ingest config from the trainer's needs and the user's settings.
    batches      Runs a trainer's per-sample code in the workers, and wraps the loader.
    distributed  Shards a validation set, and shares a result of rank 0.
    serving      Refuses settings that a served checkpoint could not reproduce.
    record       Writes the mixture into a checkpoint.
    sample_logs  Starts the log from which `ingest show` rebuilds a step.
    summary      Prints the opening and closing summaries.
    bench        `--ingest.bench`.
    verify       `--ingest.verify`.

`lerobot_steps` is outside `lerobot` because checkpoints store its import path.
"""
