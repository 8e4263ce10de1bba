"""What a dataset declares about itself: its frame rate and its features."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from ingest.config import Pixels
from ingest.datasets.features import ID_COLUMNS, STANDARD_COLUMNS, Feature, parse_feature, scalar
from ingest.errors import ConfigError, DataError, did_you_mean


@dataclass(frozen=True)
class Info:
    """A dataset's declaration. `features` has the standard columns, stored or not."""

    version: str  # LeRobot's, such as "v3.0", or else the kind of format, such as "custom".
    declared_in: str  # What an error message tells the user to correct, such as "meta/info.json".
    fps: float
    features: dict[str, Feature]
    robot_type: str | None


def parse_info(
    raw: Mapping[str, Any], pixels: Mapping[str, Pixels], version: str, declared_in: str
) -> Info:
    """Parses `fps`, `features` and `robot_type`. Call it within `parsing`.

    `pixels` is the dataset's setting of that name.
    """
    fps = float(raw["fps"])
    if not 0 < fps < math.inf:
        raise ValueError(f"fps is {fps}, and must be positive")
    features = {
        key: parse_feature(key, value, pixels.get(key)) for key, value in raw["features"].items()
    }
    for key in STANDARD_COLUMNS:
        if key not in features or features[key].kind != "number":
            features[key] = scalar(key, "int64" if key in ID_COLUMNS else "float32")
    features = {key: replace(f, declared_in=declared_in) for key, f in features.items()}
    cameras = [key for key, feature in features.items() if feature.is_camera]
    if unknown := sorted(pixels.keys() - set(cameras)):
        raise ConfigError(
            f"pixels lists {unknown[0]!r}, which is not a stored camera. "
            + did_you_mean(unknown[0], cameras)
        )
    return Info(version, declared_in, fps, features, raw.get("robot_type"))


@contextmanager
def parsing(label: str) -> Iterator[None]:
    """Turns the errors of parsing a malformed declaration into a `DataError` that names it."""
    try:
        yield
    except ConfigError:
        raise
    except DataError as error:
        raise error.with_context(f"{label}: ") from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise DataError(f"{label} is not usable: {reason}. Correct the file.") from None
