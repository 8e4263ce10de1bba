"""Rewrites the needed streams at training size, as LeRobot v3.0 datasets."""

from ingest.jobs.prepare.run import prepare

__all__ = ["prepare"]
