"""The base class for a format of the user's own."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ingest.config import DatasetConfig
from ingest.storage.files import Store


class EpisodeSource(ABC):
    """Reads a dataset in a format of your own. Name your subclass in a dataset's `format`.

    Implement `describe`, `list_episodes`, and `read_episode` or `read_range`. An instance is
    pickled, and is called from several threads, so it should keep no file open. Raise
    `ingest.DataError` for a faulty episode, so that `on_error: skip` can skip it.

    A dataset's `format_args` are passed to the constructor as keyword arguments:

        def __init__(self, *args, camera="top"):
            super().__init__(*args)
            self.camera = camera

    Args:
        store: The dataset's folder. `self.path` is its path or URL.
        config: The dataset's entry in the mixture.
    """

    def __init__(self, store: Store, config: DatasetConfig) -> None:
        self.store, self.config, self.path = store, config, store.location

    @abstractmethod
    def describe(self) -> Mapping[str, Any]:
        """Declares the dataset.

        Returns:
            `fps` and `features`, as in LeRobot's meta/info.json. If there are features of the dtype
            "video", also a `video_path` such as "{video_key}/{episode_index}.mp4".
        """

    @abstractmethod
    def list_episodes(self) -> Iterable[Mapping[str, Any]]:
        """Lists the episodes, in any order.

        Returns:
            Each one's `episode_index`, `length` and `task`, and any other facts for expressions.
        """

    def read_episode(self, episode_index: int, keys: Sequence[str]) -> Mapping[str, Any]:
        """Reads some features of a whole episode. Each camera is read by a call of its own.

        Args:
            episode_index: As `list_episodes` gave it.
            keys: The features to read. If other cameras are returned too, they are not read again.

        Returns:
            For each key, an array with a row per frame. For the dtype "image", a picture per frame:
            the bytes of a PNG or JPEG, a uint8 [H, W, 3] array, or for depth an [H, W] array.
        """
        raise NotImplementedError

    def read_range(
        self, episode_index: int, keys: Sequence[str], start: int, stop: int
    ) -> Mapping[str, Any]:
        """Reads some rows of an episode. With this method, a sample reads only its own pictures.

        Args:
            episode_index: As `list_episodes` gave it.
            keys: The features to read.
            start: The first row, counted from the episode's start.
            stop: One past the last row.

        Returns:
            The same as `read_episode`, with `stop - start` rows.
        """
        raise NotImplementedError

    def version(self, episode_index: int) -> str:
        """Returns text that changes with an episode. Override it, and caches will outlast a run.

        Args:
            episode_index: As `list_episodes` gave it.
        """
        return self.store.run_id
