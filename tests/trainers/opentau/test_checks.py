"""What the OpenTau launcher refuses, tested without OpenTau."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import ingest
from ingest.trainers.opentau.checks import check_serving, check_units
from ingest.trainers.options import Options
from tests.support import TOP, config_for


def mixture(**rows):
    """Of an arm in radians, one in ticks and another in radians, padded as OpenTau does."""
    names, statistics = ["radians", "ticks", "more radians"], []
    for mean, std in ((0.1, 0.8), (2000, 400), (-0.4, 0.5)):
        own = {"mean": mean, "std": std, "min": mean - 2 * std, "max": mean + 2 * std}
        own = {key: np.array([value] * 6 + [0] * 26) for key, value in own.items()}
        statistics.append({"state": own, "actions": own})
    return SimpleNamespace(
        norm_key_to_dataset_names={row: [names[n] for n in own] for row, own in rows.items()},
        dataset_name_to_index={name: number for number, name in enumerate(names)},
        per_dataset_stats=statistics,
    )


def test_unlike_units_may_not_share_a_row(caplog):
    cfg = SimpleNamespace(policy=None, resume=False)
    check_units(cfg, mixture(one=[0, 2], other=[1]), Options())
    ranges = r"-1\.5 to 1\.7 in 'radians', but 1200 to 2800 in 'ticks'.*robot_type"
    with pytest.raises(ingest.ConfigError, match=ranges):
        check_units(cfg, mixture(one=[1, 0, 2]), Options())
    cfg.resume = True
    check_units(cfg, mixture(one=[0, 1]), Options())
    assert "unlike units" in caplog.text


@pytest.mark.parametrize(
    ("transform", "is_refused"),
    [
        ("ingest.augment:ColorJitter", False),
        ("tests.plugins:darken_at_random", False),
        ("tests.plugins:darken", True),
        ({"call": "ingest.augment:RandomCrop", "args": {"size": [8, 8]}}, True),
    ],
)
def test_a_transform_that_serving_would_lack_is_refused(marked, transform, is_refused):
    tree = config_for(marked, {TOP: {"offsets": [0]}}).model_dump(mode="json", exclude_unset=True)
    tree["sample"]["transforms"] = [transform]
    config = ingest.parse_config(tree)
    check_serving(config, Options(serve="none"))
    with pytest.raises(ingest.ConfigError, match="transforms") if is_refused else nullcontext():
        check_serving(config, Options())
