"""Streams LeRobot datasets through Ray Data into training. See docs/reference/api.md."""

import os

import lazy_loader

# Under `uv run`, Ray would build its workers a new environment from the project's lock file, which
# may lack ingest. Ray reads this variable, and the next, when it is imported.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
# When Ray Data fetches a block's metadata in a thread, a task takes two turns of its scheduler to
# finish. That slows a stream whose blocks take under a quarter of a second, and does nothing worse.
os.environ.setdefault("RAY_DATA_METADATA_PREFETCH_ON_THREAD", "0")

# The public names are listed in __init__.pyi, and each is loaded on first use. So `ingest --help`
# needs neither torch nor Ray, and `describe` and `dataset` need no Ray.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
