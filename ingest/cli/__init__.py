"""The `ingest` command: arguments come in, and a job's result goes out as text or JSON.

`main.py` defines the short commands, and `text.py` formats their results. The others have a file
each, named after them. `common.py` has what they share, and `next_step.py` chooses the command that
`ingest check` recommends.
"""
