"""Writes LeRobot datasets."""
