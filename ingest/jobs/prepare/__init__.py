"""`ingest prepare`: a mixture of any formats comes in, and LeRobot v3.0 copies go out.

The copies hold only the features that the streams use.

    layout    Plans a copy, with `columns`, `names` and `stale`, in parts of one data file each.
    part      Writes one part, as a task. `frames` reads its source, and `video` encodes it.
    finish    Writes a copy's metadata.
    config    Builds the config that reads the copies.
    run       Runs the missing parts, and then those two.
"""
