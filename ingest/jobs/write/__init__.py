"""The LeRobot writer: episodes come in as arrays, and a dataset's files go out.

`dataset.py` is the public `write_dataset`, and `columns.py` and `facts.py` validate its input. It
shares the rest with `prepare`: `encoding.py` makes the MP4 and Parquet files, `meta.py` the meta/
folder, and `statistics.py` the statistics in it.
"""
