"""One-off jobs: a config comes in, and a report or new files go out.

Each job is a public function of `ingest`, and most are also commands.

- `check/` lists the faults of a mixture, and the settings that fix them.
- `stats/` computes normalisation statistics.
- `prepare/` rewrites datasets at training size.
- `write/` writes LeRobot datasets, for `write_dataset` and for `prepare`.
- `bench.py` measures the loader, and `demo.py` generates a dataset to try it on.
- `faults.py` finds faulty episodes: `check` lists them, and `stats` and `prepare` skip them.
- `partitions.py` splits a dataset among a job's tasks, and estimates how long each takes.
"""
