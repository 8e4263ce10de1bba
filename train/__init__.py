"""The entry point `python -m train`. The trainer itself is `ingest.training`."""

from ingest.training import run

__all__ = ["run"]
