"""A run goes on with the statistics that it began with."""

import itertools
import shutil

import numpy as np
import pytest

import ingest
from tests.support import NUMBERS, config_for, metrics, write_marked

STREAMS = {name: stream | {"normalize": "zscore"} for name, stream in NUMBERS.items()}


def collected(folder, episodes, *overrides):
    """The config of a dataset that has so many episodes by now, after `ingest stats`."""
    shutil.rmtree(folder / "cubes", ignore_errors=True)
    root = write_marked(folder / "cubes", [40] * episodes, cameras=())
    where = f"sample.norm_stats={folder / 'stats'}", f"train.run_dir={folder / 'run'}"
    config = config_for(root, STREAMS, *where, *overrides, decode_workers=0)
    ingest.stats(config)
    return config


def test_a_loader_does_not_resume_with_other_statistics(tmp_path):
    config = collected(tmp_path, 2)
    kept, loader = ingest.copy_statistics(config, str(tmp_path / "run")), ingest.loader(config)
    list(itertools.islice(loader, 2))
    state, before = loader.state_dict(), ingest.dataset(kept)[0]["state"]

    config = collected(tmp_path, 9)
    with pytest.raises(ingest.ConfigError, match=r"'cubes': 'state' is normalised otherwise"):
        ingest.loader(config).load_state_dict(state)
    kept = ingest.copy_statistics(config, str(tmp_path / "run"))
    ingest.loader(kept).load_state_dict(state)
    np.testing.assert_array_equal(ingest.dataset(kept)[0]["state"], before)

    del state["statistics"]  # As the message says, to change the scale on purpose.
    ingest.loader(config).load_state_dict(state)
    anew = ingest.copy_statistics(config, str(tmp_path / "run"), replace=["cubes"])
    assert (ingest.dataset(anew)[0]["state"] != before).any()


def test_a_resumed_run_trains_and_serves_on_its_first_scale(tmp_path, cluster, monkeypatch):
    """It begins without Ray Train, and is resumed under it."""

    def served():
        serving = ingest.Preprocessor(ingest.load_config(tmp_path / "run/config.json"))
        return serving.actions(np.zeros((4, 3)))

    model = "train.model=tests.plugins:model_of_the_highest_state", "loader.batch_size=64"
    with monkeypatch.context() as patch:
        patch.setattr(ingest, "has_cluster", lambda: False)
        ingest.training.run(collected(tmp_path, 2, *model, "train.steps=1"))
    before = served()
    ingest.training.run(collected(tmp_path, 9, *model, "train.steps=2"))
    np.testing.assert_array_equal(served(), before)
    # Episodes 0 and 1 have the mean 0.5 and the spread 0.5, which makes 15 of episode 8.
    assert [line["loss"] for line in metrics(tmp_path / "run")] == pytest.approx([1, 15], rel=1e-3)
