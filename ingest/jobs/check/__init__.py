"""`ingest check`: a config comes in, and a report of its faults and their fixes goes out.

`run.py` takes these steps in order:

1. `mismatches.py` compares the datasets' metadata with the streams and with each other.
   `missing_streams.py` proposes a stored feature for each stream that a dataset lacks. `guesses/`
   tells which features are the state, the action and matching cameras, for `init` too.
2. `fix_search.py` finds the faults of the episodes, and tries the settings that `fixes.py` proposes
   until they pass.
   `orientation.py` lists the cameras whose channel order and rotation the user should confirm.
   `topics.py` measures the rates, gaps and ages of a bag's topics.
3. With `--sync`, `pictures/` compares each camera's motion with the robot's.
4. `dry_run.py` does what a run does before its first batch.
5. `numbers/` looks for constant values, jumps and outliers, and ranks the episodes.

`report.py` and `dataset_report.py` hold the result, and `findings.py` merges the faults that have
one cause. `page.py` renders it with `figures.py`, and `config_file.py` applies its fixes to a file.
"""
