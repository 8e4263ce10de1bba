"""Loads LeRobot datasets for training robot policies: a config comes in, and batches go out.

docs/reference/api.md describes each public name.
"""

import lazy_loader

# The public names are listed in __init__.pyi, and each is loaded on first use. So `ingest --help`
# needs neither torch nor Ray, and `describe` and `dataset` need no Ray.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
