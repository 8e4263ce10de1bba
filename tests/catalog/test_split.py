import itertools
import json
import shutil

import pytest

import ingest
from tests.support import NUMBERS, ROOT, config_for, in_order, joined, local_loader, write_marked

STORED = ROOT / "tests/stored/split-1"


def episodes(config, split="validation", dataset=0):
    found = in_order(config, split=split)
    return sorted(set(found["episode_index"][found["dataset_index"] == dataset].tolist()))


@pytest.fixture(scope="module")
def sizes(tmp_path_factory):
    """One recording at several sizes, each in a folder of another name."""
    folder = tmp_path_factory.mktemp("sizes")
    return {n: write_marked(folder / f"of-{n}", [2] * n, cameras=()) for n in (2, 20, 40)}


@pytest.mark.parametrize("fraction", [0.001, 0.1, 0.3, 0.5, 0.9])
def test_the_split_depends_on_neither_size_nor_name(sizes, fraction):
    for seed in range(3):
        settings = f"mixture.validation_fraction={fraction}", f"mixture.validation_seed={seed}"
        held = {n: episodes(config_for(root, NUMBERS, *settings)) for n, root in sizes.items()}
        for count, found in held.items():
            assert found == [episode for episode in held[40] if episode < count]
            assert 0 < len(found) < count and abs(len(found) - fraction * count) <= 1


def test_the_split_is_the_same_in_every_release(sizes):
    config = config_for(sizes[40], NUMBERS, "mixture.validation_fraction=0.15")
    assert episodes(config) == [1, 9, 18, 26, 30, 35]


def test_no_entry_trains_on_what_another_entry_of_its_dataset_holds_out(marked):
    config = config_for([{"path": marked, "validation_episodes": [3]}, f"{marked}/"], NUMBERS)
    assert episodes(config, "train", dataset=1) == [0, 1, 2, 4, 5, 6]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A run of release 0.1 in its second epoch. It began with 8 episodes, and has 16."""
    monkeypatch.chdir(tmp_path)
    write_marked("grown", [9] * 16, cameras=())
    config = config_for("grown", NUMBERS, "mixture.validation_fraction=0.25", passes=1)
    return config, json.loads((STORED / "progress.json").read_text())


def test_a_stored_run_keeps_its_split_through_further_resumes_and_growth(stored, caplog):
    config, saved = stored
    state, seen, held = saved["state"], saved["delivered"], saved["held_out"]
    assert episodes(ingest.pin_commits(config, state)) == held != episodes(config)
    for count, batches in [(16, 2), (20, None)]:
        shutil.rmtree("grown")
        write_marked("grown", [9] * count, cameras=())
        loader = local_loader(ingest.parse_config(config, ["loader.batch_size=8"]))
        loader.load_state_dict(state)
        seen += joined(itertools.islice(loader, batches))["index"].tolist()
        state = json.loads(json.dumps(loader.state_dict()))
    now = episodes(ingest.pin_commits(config, state))
    assert now[:-1] == held and "ingest.pin_commits(config, state)" in caplog.text
    assert sorted(seen) == [index for index in range(180) if index // 9 not in now]


def test_a_stored_runs_config_has_its_split_and_a_new_runs_has_the_new_one(stored, tmp_path):
    config, saved = stored
    local_loader(ingest.load_config(STORED / "config.json")).load_state_dict(saved["state"])
    shutil.rmtree("grown")
    write_marked("grown", [9] * 8, cameras=())
    assert episodes(ingest.load_config(STORED / "config.json")) == saved["held_out"][:2]
    (file := tmp_path / "config.json").write_text(config.model_dump_json())
    assert episodes(ingest.load_config(file)) == episodes(config) != saved["held_out"][:2]


def test_a_stored_run_keeps_its_split_when_episodes_are_left_out(stored):
    config, saved = stored
    without = config.replace({"mixture.datasets.0.exclude_episodes": [2, 3, 9]})
    (loader := local_loader(without)).load_state_dict(saved["state"])
    state, gone = loader.state_dict(), [2, 9, *saved["held_out"]]
    expected = {index for index in range(144) if index // 9 not in gone} - set(saved["delivered"])
    assert sorted(joined(loader)["index"]) == sorted(expected)
    assert episodes(ingest.pin_commits(without, state)) == saved["held_out"][1:]
    # That release chose the split among the listed episodes.
    with pytest.raises(ingest.ConfigError, match=r"would move.*use exclude_episodes"):
        local_loader(config.replace({"mixture.datasets.0.episodes": [0, 1, 4]})).load_state_dict(
            state
        )
