"""`ingest check`: a config comes in, and a report of its faults and their fixes goes out.

`run.py` takes these steps in order:

1. `mismatches.py` compares the datasets' metadata with the streams and with each other.
   `missing_streams.py` proposes a stored feature for each stream that a dataset lacks.
2. `fix_search.py` finds the faults of the episodes, and tries the settings that `fixes.py` proposes
   until they pass.
3. With `--sync`, `pictures/` compares each camera's motion with the robot's.

`report.py` and `dataset_report.py` hold the result, and `page.py` renders it.
"""
