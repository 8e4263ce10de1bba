"""Refuses the settings that openpi's `create_trained_policy` would not repeat.

A checkpoint holds no transforms. Serving runs those of the openpi config, and nothing of ours.
"""

import logging
from collections.abc import Iterator, Sequence

import numpy as np

import ingest
from ingest.trainers import serving as servable
from ingest.trainers import settings
from ingest.trainers.launcher import refuse
from ingest.trainers.openpi.data import Data, stored_sources

logger = logging.getLogger("ingest")


def require_servable(data: Data) -> None:
    """A resumed run only gets warnings, since it must go on as it began."""
    config, options = data.given, data.options
    if options.serve == servable.NO_SERVING:
        return
    datasets = dict(zip(config.mixture.names(), config.mixture.datasets, strict=True))
    rescaled = [name for name, dataset in datasets.items() if dataset.rescale]
    others = {
        "sample.transforms that crop, or that are not random": servable.centre_crops(config) != {},
        "a rescale of every dataset": len(rescaled) == len(datasets),
    }
    servable.refuse_unservable(config, options, others)
    if rescaled:
        logger.warning(
            "Warning: The checkpoints take and give the units of the datasets without a rescale. "
            "To serve the robot of %s, convert its state and its actions yourself.",
            " or ".join(map(repr, rescaled)),
        )
    if options.state:
        return
    refuse(
        {"a config with no asset_id": data.data_config.asset_id is None},
        "Serving finds the statistics by it. Give it one, as with --data.assets.asset-id=mixture.",
    )
    target = _model_size(data)
    refuse(
        dict.fromkeys(_unlike_pictures(config, data.cameras, target), True),
        "Serving only pads and scales a camera's frames, and would show the model another picture. "
        f"Give it size: {list(target)} and no fit. Or add --ingest.serve={servable.NO_SERVING}, "
        "and call ingest.resize yourself when serving.",
    )


def is_served_alike(
    stored: Sequence[int], size: Sequence[int], fit: str, target: Sequence[int]
) -> bool:
    """Tells whether our resize and then openpi's give the picture that openpi's gives alone."""
    shape, ours, theirs = (np.array(own, float) for own in (stored, size, target))
    scale, direct = (ours / shape).min(), (theirs / shape).min()
    has_borders = (ours - shape * scale).max() > 1
    if has_borders and fit != "pad_center":
        return False
    shrinkage = (direct - scale * (theirs / ours).min()) * shape.max()  # In pixels.
    lost_detail = (min(1, direct) - scale) * shape.max()
    return bool(shrinkage <= 2 and lost_detail <= 2)


def _unlike_pictures(
    config: ingest.Config, cameras: Sequence[str], target: Sequence[int]
) -> Iterator[str]:
    streams = config.sample.streams or {}
    sizes = {key: size for key in cameras if (size := streams[key].size)}
    for number, plain in enumerate(settings.plain_descriptions(config) if sizes else ()):
        rename = config.mixture.datasets[number].rename
        for key, size in sizes.items():
            (source, _), *_ = stored_sources(config, number, key)
            stored = plain["shapes"].get(rename.get(source, source), ())[-2:]
            if stored and not is_served_alike(stored, size, streams[key].fit, target):
                yield (
                    f"size: {list(size)} with fit: {streams[key].fit} for {key}'s frames of "
                    f"{list(stored)}"
                )


def _model_size(data: Data) -> tuple[int, int]:
    """Without a `ResizeImages`, the model itself resizes in the same way."""
    from openpi.models.model import IMAGE_RESOLUTION
    from openpi.transforms import ResizeImages

    steps = [*data.data_config.data_transforms.inputs, *data.data_config.model_transforms.inputs]
    sizes = ((step.height, step.width) for step in steps if isinstance(step, ResizeImages))
    return next(sizes, IMAGE_RESOLUTION)
