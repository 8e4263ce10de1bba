"""LeRobot's format, v2.0 to v3.0, stored as parquet or as Lance.

In: a dataset's folder. Out: a `DatasetSource`, which `datasets/choose.py` opens.

    source.py          What both kinds of storage share: the metadata, the videos and the images.
    parquet_source.py, lance.py
                       The rows of each kind of storage.
    meta.py            The files in meta/.
    episodes.py        Which file holds each episode.
    spans.py           Which frames of a shared video file are each episode's.
    images.py          Cameras whose column holds image files, or their paths.
    extras.py          Language, scores and other features that meta/info.json does not declare.
    prepared.py        The record that `ingest prepare` leaves in a dataset.
    diagnosis.py       Error messages for files that are missing or misplaced.
"""
