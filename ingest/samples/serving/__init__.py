"""Serving: training's steps for a live observation, and their inverse for the policy's actions.

In: a config with its statistics, and the robot's raw values. Out: the policy's inputs, and actions
in the robot's units. `preprocessor.py` is the entry point, and works on streams.

`session.py` puts the robot's own keys (`keys.py`), a history (`history.py`) and the order and rate
of its commands (`chunk.py`) around that. It goes by the description in `robot.py`.
`synchronizer.py` makes its observations from stamped messages.
"""
