"""The sample log: which samples each step of a run had, on each rank. `ingest show` reads it.

It stores positions, and not samples. A position and the plan give the sample, and a checksum proves
that it has come out the same.

    layout      The files and their lines. This is a stored format.
    source      What positions refer to: the config and the data state that a loader started from.
    log         `SampleLog`, which a training loop calls after each step.
    writer      Writes one rank's files in the background.
    reader      Finds the last version of a step, and each step's loss.
"""
