"""Refuses a file of a Zarr store that a symbolic link leads outside the store."""

import os
import re

from ingest.errors import DataError
from ingest.storage.files import Store


def require_inside(store: Store, folder: str, name: str) -> None:
    """Raises if `name` lies outside `folder`, other than in blobs/ of the Hub's cache."""
    if store.is_remote:
        return
    root = os.path.join(os.path.realpath(store.path(folder)), "")
    blobs = re.sub("/snapshots/[0-9a-f]{40}/.*", "/blobs/", root)
    if not os.path.join(os.path.realpath(store.path(name)), "").startswith((root, blobs)):
        raise DataError(
            f"A symbolic link leads {store.label(name)} outside its store. Replace the link with "
            "the file, as `cp -rL` does. If you made the link, set format_args: "
            "{follow_symlinks: true} on this dataset."
        )
