"""The recipes and the examples of the manual, as they are written there."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ingest
from ingest.samples.pipeline import Pipeline
from tests.catalog.curation.support import add_column
from tests.docs.support import blocks
from tests.support import ROOT, joined, samples

ROW = np.arange(60)
# By the title of each recipe: what its samples have to show.
RECIPES = {
    "Keep successes": lambda s: set(s["index"]) == set(range(1, 60)),
    "Weight interventions": lambda s: np.mean(s["intervention"][s["dataset_index"] == 0]) > 0.4,
    "Prefer high advantages": lambda s: s["advantage"].min() > 0.5 and s["advantage"].mean() > 1.3,
    "Drop idle frames": lambda s: set(s["frame_index"]) == set(range(41)),
    "Drop unusual episodes": lambda s: set(s["episode_index"]) == {0},
    "Paraphrase instructions": lambda s: len(set(s["task"])) == 3,
    "Train on subtasks": lambda s: set(s["subtask"]) == {"lift"},
    "Augment": lambda s: s["top"].shape[2:] == (224, 224) and 0 < s["wrist_mask"].mean() < 1,
    "Predict poses relative to the gripper": lambda s: np.allclose(
        s["actions"][:, 0], [0, 0, 0, 1, 0, 0, 0, 1, 0]
    ),
}


@pytest.fixture(scope="module")
def cubes(tmp_path_factory):
    """A working directory with the dataset and the table that the recipes name."""
    folder = tmp_path_factory.mktemp("recipes")
    pose = np.zeros((60, 7), np.float32)
    pose[:, 0], pose[:, 6] = np.minimum(ROW, 40) / 100, 1
    frames = np.full((60, 32, 32, 3), 128, np.uint8)
    episode = {f"observation.images.{name}": frames for name in ("top", "wrist")}
    episode |= {"observation.state": pose, "action": pose, "intervention": ROW < 12}
    episode["task"], spiked = "pick the cube", pose.copy()
    spiked[5, 1] = 9
    both = {"observation.state": spiked, "action": spiked}
    ingest.write_dataset(root := folder / "data/cubes", [episode, episode | both], 30)
    ingest.check(root).write_rankings(folder / "ranking")
    add_column(root, "subtask_index", pa.array([-1, 0] * 60), "int64")
    subtasks = pa.table({"subtask_index": [0], "subtask": ["lift"]})
    pq.write_table(subtasks, root / "meta/subtasks.parquet")
    advantages = {f"{e},{row / 30}": row / 30 for e in range(2) for row in range(60)}
    (root / "meta/advantages.json").write_text(json.dumps(advantages))
    (folder / "labels.csv").write_text("episode_index,success\n0,true\n1,false\n")
    return folder


@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe_does_what_its_title_says(cubes, monkeypatch, title):
    monkeypatch.chdir(cubes)
    recipes = dict(zip(RECIPES, blocks(ROOT / "docs/how-to/curate.md", "yaml"), strict=True))
    assert (
        f"## {title}\n\n```yaml\n{recipes[title]}" in (ROOT / "docs/how-to/curate.md").read_text()
    )
    (cubes / "run.yaml").write_text(recipes[title])
    count = 48 if title == "Augment" else 256  # Only that recipe has pictures to make.
    assert RECIPES[title](samples(ingest.load_config("run.yaml"), count))


@pytest.mark.parametrize("unscored", [float("nan"), None, "absent"])
def test_the_advantage_recipe_draws_no_frame_without_a_score(
    cubes, tmp_path, monkeypatch, unscored
):
    monkeypatch.chdir(shutil.copytree(cubes, tmp_path / "copy"))
    scores = {f"0,{row / 30}": row / 30 for row in range(60)}
    scores |= {} if unscored == "absent" else {f"1,{row / 30}": unscored for row in range(60)}
    Path("data/cubes/meta/advantages.json").write_text(json.dumps(scores))
    recipe = blocks(ROOT / "docs/how-to/curate.md", "yaml")[2]
    Path("run.yaml").write_text(recipe)
    found = samples(ingest.load_config("run.yaml"), 512)
    assert set(found["index"]) == set(range(18, 60))
    assert found["advantage"].mean() == pytest.approx(
        np.average(ROW[18:] / 30, weights=np.exp(ROW[18:] / 30)), abs=0.02
    )
    with pytest.raises(ingest.ConfigError, match="frame_weight is null or NaN in episode 1"):
        samples(ingest.load_config("run.yaml", ["mixture.datasets.0.where=null"]))


def test_a_source_and_a_transform_of_ones_own(tmp_path, monkeypatch):
    module, script = blocks(ROOT / "docs/how-to/add-a-format.md", "python")
    (tmp_path / "my_robot.py").write_text(module)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert "assert " in script
    exec(script, {"__name__": "__main__"})


@pytest.mark.slow
def test_the_curated_mixture_resumes_and_loses_and_repeats_nothing(data, tmp_path, monkeypatch):
    (tmp_path / "data").symlink_to(data)
    (tmp_path / "train").symlink_to(ROOT / "train")
    monkeypatch.chdir(tmp_path)
    overrides = ["loader.decode_workers=0", "loader.run_length=2", "loader.block_size=64"]
    config = ingest.load_config("train/configs/curated.yaml", overrides)
    for dataset in ingest.describe(config)["datasets"]:
        assert dataset["name"] == "gr1" or dataset["dropped"]["drop_idle"] > 0
    ingest.stats(config)
    positions, state = [], None
    for batches in (3, 2):
        with ingest.loader(config, format="numpy") as loader:
            if state:
                loader.load_state_dict(state)
            positions += joined(itertools.islice(loader, batches))["position"].tolist()
            state = json.loads(json.dumps(loader.state_dict()))
    assert positions == list(range(5 * 32))
    planned = Pipeline(config).plan.samples(0, 3000)
    assert 6 not in planned.episode_slot[planned.dataset == 0]
