"""The checks of the numbers: fixed datasets come in, and warnings and a ranking go out.

- `run.py` starts the tasks, and adds their results to the reports.
- `streams.py` tells which streams are the actions and the state.
- `baseline.py` learns from a sample of the episodes how each dimension usually moves, and
  `motion.py` compares one episode with that. `episodes.py` is one task.
- `ranking.py` scores the episodes, and writes them as side tables.
- `scales.py` finds the largest normalised values, and unlike units in a statistics group.
"""
