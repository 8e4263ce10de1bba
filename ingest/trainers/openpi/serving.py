"""Refuses the settings that openpi's `create_trained_policy` would not repeat.

A checkpoint holds no transforms. Serving runs those of the openpi config, and nothing of ours.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ingest.trainers import settings
from ingest.trainers.launcher import refuse
from ingest.trainers.openpi.data import TrainingData
from ingest.trainers.options import NO_SERVING
from ingest.trainers.serving import require_stock_serving


def require_servable(data: TrainingData) -> None:
    """Raises if a checkpoint would be served wrongly. A resumed run only gets warnings."""
    require_stock_serving(data.given, data.options, {})
    if data.options.serve == NO_SERVING or data.options.state:
        return
    refuse(
        {"a config with no asset_id": data.data_config.asset_id is None},
        "Serving finds the statistics by it. Give it one, as with --data.assets.asset-id=mixture.",
    )
    target = _model_size(data)
    refuse(
        dict.fromkeys(_mismatched_resizes(data, target), True),
        "Serving only pads and scales a camera's frames, and would show the model another picture. "
        f"Give it size: {list(target)} and no fit. Or add --ingest.serve={NO_SERVING}, "
        "and call ingest.resize yourself when serving.",
    )


def is_served_alike(
    stored: Sequence[int], size: Sequence[int], fit: str, target: Sequence[int]
) -> bool:
    """Tells whether our resize and then openpi's give the picture that openpi's gives alone."""
    shape, ours, model = (np.array(pair, float) for pair in (stored, size, target))
    scale, direct = (ours / shape).min(), (model / shape).min()
    has_borders = (ours - shape * scale).max() > 1
    if has_borders and fit != "pad_center":
        return False
    shrinkage = (direct - scale * (model / ours).min()) * shape.max()  # In pixels.
    lost_detail = (min(1, direct) - scale) * shape.max()
    return bool(shrinkage <= 2 and lost_detail <= 2)


def _mismatched_resizes(data: TrainingData, target: Sequence[int]) -> Iterator[str]:
    """Describes each camera's resize that gives another picture than serving would."""
    for index, stored_sizes in enumerate(data.camera_sizes):
        for key in data.cameras:
            stream = (data.given.sample.streams or {})[key]
            stored = stored_sizes.get(settings.stored_sources(data.given, index, key)[0][0])
            size, fit = stream.size, stream.fit
            if size and stored and not is_served_alike(stored, size, fit, target):
                yield f"size: {list(size)} with fit: {fit} for {key}'s frames of {stored}"


def _model_size(data: TrainingData) -> tuple[int, int]:
    """Returns the size of the first `ResizeImages`, or else the one that the model resizes to."""
    from openpi.models.model import IMAGE_RESOLUTION
    from openpi.transforms import ResizeImages

    steps = [*data.data_config.data_transforms.inputs, *data.data_config.model_transforms.inputs]
    sizes = ((step.height, step.width) for step in steps if isinstance(step, ResizeImages))
    return next(sizes, IMAGE_RESOLUTION)
