"""The picture checks of `check --sync`: datasets come in, and lags and faulty episodes go out.

They rest on one fact: when the joints move, the pixels move.

- `run.py` starts the tasks, and turns their results into warnings and suggested settings.
- `episodes.py` is one task. It decodes episodes at a small size, and analyses each camera.
- `motion.py` measures the motion of pictures and joints, and `lag.py` finds the lag at which they
  agree best.
- `outages.py` finds black and frozen stretches, and `swaps.py` finds swapped cameras.
"""
