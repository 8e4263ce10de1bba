"""`ingest check`: a config comes in, and a report of its faults and their fixes goes out.

`run.py` takes these steps in order:

1. `mismatches.py` compares the datasets' metadata with the streams and with each other.
   `missing_streams.py` proposes a stored feature for each stream that a dataset lacks.
2. `scan.py` runs `episodes.py` on every episode, in parallel.
3. `fix_search.py` tries the settings that `fixes.py` proposes, until the episodes pass.
4. With `--sync`, `pictures/` compares each camera's motion with the robot's.

`report.py` and `dataset_report.py` hold the result, and `page.py` renders it. `on_error.py` lets
the other jobs apply `mixture.on_error` before they start.
"""
