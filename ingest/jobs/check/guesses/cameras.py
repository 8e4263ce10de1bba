"""Tells from a camera's name where it is mounted, and matches cameras with streams."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ingest.jobs.check.guesses.words import side_of, vocabulary, words_of

# Depth and masks are often stored as ordinary colour video. They are "derived" all the same.
Mount = Literal["scene", "wrist", "tactile", "derived"]
_MOUNTS: dict[Mount, frozenset[str]] = {
    "derived": vocabulary(
        "depth disparity seg segmentation semantic mask normal flow ir infra infrared thermal "
        "pointmap goal next"
    ),
    "tactile": vocabulary("tactile touch gelsight digit"),
    "wrist": vocabulary("wrist hand handeye gripper ee eef effector arm"),
}
_SCENE_VIEWS = {  # The best main camera comes first.
    "above": vocabulary("top high head overhead ego egoview up above birdview"),
    "front": vocabulary("front frontview base main primary agentview exterior external third"),
    "unknown": frozenset[str](),
    "side": vocabulary("side sideview low secondary"),
    "behind": vocabulary("back rear"),
}
_FILLERS = vocabulary("observation obs image img video cam camera rgb color colour view raw")


@dataclass(frozen=True)
class Camera:
    """What the names of a camera, or of a stream and its sources, say about it."""

    mount: Mount
    side: str | None
    view: str  # A key of `_SCENE_VIEWS`.
    words: frozenset[str]

    @classmethod
    def named(cls, *names: str) -> "Camera":
        words = [word for name in names for word in words_of(name) if word not in _FILLERS]
        mount = next((m for m, known in _MOUNTS.items() if known.intersection(words)), None)
        view = next((v for v, known in _SCENE_VIEWS.items() if known.intersection(words)), None)
        return cls(mount or "scene", side_of(words), view or "unknown", frozenset(words))

    @property
    def rank(self) -> tuple[bool, int, bool]:
        """Sorts the cameras of one mount, with the most useful first."""
        return "fisheye" in self.words, list(_SCENE_VIEWS).index(self.view), self.side == "right"

    def likeness(self, other: "Camera") -> tuple[int, float, bool]:
        """Compares two cameras of one mount: by side, then by shared words, then by view."""
        sides = 0 if not (self.side and other.side) else 1 if self.side == other.side else -1
        either = self.words | other.words
        shared = len(self.words & other.words) / len(either) if either else 1.0
        return sides, shared, self.view == other.view != "unknown"


def ranked_cameras(keys: Iterable[str], mount: Mount) -> list[str]:
    """Returns the cameras of one mount, with the most useful first."""
    cameras = {key: Camera.named(key) for key in keys}
    return sorted((k for k in cameras if cameras[k].mount == mount), key=lambda k: cameras[k].rank)


def match_cameras(streams: Mapping[str, Sequence[str]], keys: Sequence[str]) -> dict[str, str]:
    """Gives each stream the most similar camera of the same mount, and uses no camera twice.

    Args:
        streams: By stream, the names that describe it. An earlier stream wins a tie.
        keys: The cameras to choose from.

    Returns:
        A key for each stream that has a match.
    """
    pairs = []
    for stream, names in streams.items():
        wanted = Camera.named(*names)
        for key in ranked_cameras(keys, wanted.mount):
            camera = Camera.named(key)
            is_suited = "fisheye" not in camera.words - wanted.words
            pairs.append(((is_suited, wanted.likeness(camera)), stream, key))
    chosen: dict[str, str] = {}
    for _, stream, key in sorted(pairs, key=lambda pair: pair[0], reverse=True):
        if stream not in chosen and key not in chosen.values():
            chosen[stream] = key
    return {stream: chosen[stream] for stream in streams if stream in chosen}
