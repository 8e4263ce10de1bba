"""Serving: training's steps for a live observation, and their inverse for the policy's actions.

In: a config with its statistics, and the robot's raw values. Out: the policy's inputs, and actions
in the robot's units. `preprocessor.py` is the entry point.
"""
