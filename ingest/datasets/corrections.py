"""Decides how each camera's pictures are corrected: their channel order, rotation and flip."""

from collections.abc import Mapping
from dataclasses import replace

from ingest.config import PictureConfig
from ingest.datasets.features import Correction
from ingest.datasets.info import Info
from ingest.datasets.pictures import PictureHint
from ingest.errors import ConfigError, did_you_mean


def with_corrections(
    info: Info, settings: Mapping[str, PictureConfig], hints: Mapping[str, PictureHint]
) -> Info:
    """Returns the info with each camera's correction: by `settings`, or as its files state."""
    cameras = {key: feature for key, feature in info.features.items() if feature.is_camera}
    if unknown := sorted(settings.keys() - cameras.keys()):
        raise ConfigError(
            f"pictures lists {unknown[0]!r}, which is not a stored camera. "
            + did_you_mean(unknown[0], cameras)
        )
    features = dict(info.features)
    for key in cameras.keys() & {*settings, *hints}:
        given, hint = settings.get(key, PictureConfig()), hints.get(key)
        is_colour = cameras[key].kind in ("video", "image")
        if given.channels == "bgr" and not is_colour:
            raise ConfigError(f"pictures gives {key!r} channels, but it has only one. Remove that.")
        stated = hint.settings.channels if hint and hint.is_stated and is_colour else None
        is_bgr = (given.channels or stated) == "bgr"
        turn = () if given.applied else (given.rotate, given.flip)
        features[key] = replace(cameras[key], correction=Correction(is_bgr, *turn))
    return replace(info, features=features)
