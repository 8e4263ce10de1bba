"""The checks of units and of formats, tested without OpenTau."""

from types import SimpleNamespace

import numpy as np
import pytest

import ingest
from ingest.trainers.opentau.mixture import check_units, open_mixtures
from ingest.trainers.options import Options
from tests.formats.hdf5 import write_aloha
from tests.support import config_for, saved


def mixture(**rows):
    """Of an arm in radians, one in ticks and another in radians, padded as OpenTau does."""
    names, statistics = ["radians", "ticks", "more radians"], []
    for mean, std in ((0.1, 0.8), (2000, 400), (-0.4, 0.5)):
        stats = {"mean": mean, "std": std, "min": mean - 2 * std, "max": mean + 2 * std}
        stats = {key: np.array([value] * 6 + [0] * 26) for key, value in stats.items()}
        statistics.append({"state": stats, "actions": stats})
    return SimpleNamespace(
        norm_key_to_dataset_names={row: [names[n] for n in ns] for row, ns in rows.items()},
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


@pytest.mark.parametrize("path", ["towels", "towels/episode_0.hdf5"])
def test_a_raw_recording_is_refused_with_the_command_that_converts_it(marked, tmp_path, path):
    write_aloha(tmp_path / "towels", [3])
    file = saved(config_for([marked, {"path": tmp_path / path, "fps": 50}]), tmp_path)
    own = SimpleNamespace(datasets=[], pair_episodes=False, image_resample_strategy="nearest")
    cfg = SimpleNamespace(resume=False, dataset_mixture=own, dataloader_batch_size=2, seed=0)
    with pytest.raises(ingest.ConfigError, match=f"{path.split('/')[-1]}'.*ingest prepare {file}"):
        open_mixtures(cfg, Options(config=str(file)))
