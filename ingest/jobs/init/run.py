"""The `init` job."""


def init() -> None:
    raise NotImplementedError
