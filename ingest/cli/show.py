"""The `show` command, and its result as text."""


def show() -> None:
    """Write a page with the samples of a training step, or of a fresh batch."""
    raise NotImplementedError
