"""The `ingest` command: arguments come in, and a job's result goes out as text or JSON.

`main.py` defines the commands, `text.py` formats their results, and `next_step.py` chooses the
command that `ingest check` recommends.
"""
