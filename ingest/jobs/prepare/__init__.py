"""`ingest prepare`: a mixture comes in, and copies at training size go out, with their config.

The copies are LeRobot v3.0 datasets that hold only the features that the streams use. `layout.py`
plans each one, and splits it into parts of one data file each. `part.py` writes one part, as a
task. `run.py` runs the missing parts, and then writes the metadata.
"""
