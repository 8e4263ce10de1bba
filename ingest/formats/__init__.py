"""LeRobot's files: metadata, parquet and MP4. No other package knows its versions apart.

A format other than LeRobot's also needs `catalog/build.py` to make a `DatasetEntry` of it, and
`read/reader.py` to fill an `EpisodeSlice` from it.
"""
