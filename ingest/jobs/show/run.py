"""The `show` job."""


def show() -> None:
    raise NotImplementedError
