"""Guesses what a dataset's features are, for `init` and for the sources that `check` proposes.

- `vectors.py` ranks the columns that could be the state or the action, by their names.
- `cameras.py` tells wrist cameras from scene cameras, and matches cameras with streams.
- `words.py` splits names for both.
- `probe.py` reads a few episodes, to rule out features that are missing or never change.

Nothing here depends on a dataset's format.
"""
