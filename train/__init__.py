"""A Ray Train trainer to run or to copy. It uses only the public names of `ingest`."""

from train.launch import run

__all__ = ["run"]
