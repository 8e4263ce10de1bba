"""The `init` command, and its result as text."""


def init() -> None:
    """Write a first config for some datasets."""
    raise NotImplementedError
