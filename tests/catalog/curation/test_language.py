import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ingest
from tests.catalog.curation.support import add_column, config_with, kept
from tests.support import NUMBERS, config_for, in_order, samples, write_marked


def entry(style, content, **more):
    return {"role": "assistant", "content": content, "style": style, "camera": None} | more


def test_lerobots_language_columns_arrive_as_text(tmp_path):
    root = write_marked(tmp_path / "a", [6], cameras=())
    lasting = [
        entry("subtask", "reach", timestamp=1 / 30),
        entry("plan", "tidy up", timestamp=0.0),
        entry("subtask", "grasp", timestamp=4 / 30),
    ]
    events = [[], [], [entry("interjection", "slower", role="user")], [], [], []]
    add_column(root, "language_persistent", pa.array([lasting] * 6), "language")
    add_column(root, "language_events", pa.array(events), "language")
    sources = ["language.subtask", "language.plan", "language.interjection.user", "language_events"]
    found = in_order(config_with(root, {source: {} for source in sources}))
    assert found["language.subtask"].tolist() == ["", "reach", "reach", "reach", "grasp", "grasp"]
    assert set(found["language.plan"]) == {"tidy up"}
    assert found["language.interjection.user"].tolist() == ["", "", "slower", "", "", ""]
    assert [json.loads(text) for text in found["language_events"]] == events
    assert kept(root, where="subtask = 'grasp'") == [(0, 4), (0, 5)]


def test_numbered_subtasks_arrive_as_text(tmp_path):
    root = write_marked(tmp_path / "a", [4], cameras=())
    add_column(root, "subtask_index", pa.array([1, 1, -1, 0]), "int64")
    table = pa.table({"subtask_index": [0, 1], "subtask": ["grasp", "reach"]})
    pq.write_table(table, root / "meta/subtasks.parquet")
    found = in_order(config_with(root, {"subtask": {}}))
    assert found["subtask"].tolist() == ["reach", "reach", "", "grasp"]


def test_groots_annotations_arrive_as_text(data):
    key, root = "annotation.human.action.task_description", data / "gr1"
    texts = [json.loads(line) for line in (root / "meta/tasks.jsonl").read_text().splitlines()]
    table = {line["task_index"]: line["task"] for line in texts}
    numbers = in_order(config_with(root, {key: {}}, annotations="numbers"))[key]
    found = in_order(config_with(root, {key: {}}))[key]
    assert found.tolist() == [table[number] for number in numbers]
    assert {e for e, _ in kept(root, where=f"{key} LIKE '%pear%'")} == {0}


def test_an_annotation_means_the_same_in_each_dataset_of_a_mixture(tmp_path):
    key, entries = "annotation.human.validity", []
    for name, texts in {"a": ["valid", "invalid"], "b": ["invalid", "valid"]}.items():
        episode = {"action": np.zeros(2), "task": texts, key: np.arange(2)}
        ingest.write_dataset(root := tmp_path / name, [episode], 30, version="v2.1")
        (root / "meta/modality.json").write_text('{"annotation": {"human.validity": {}}}')
        entries.append({"path": root, "where": f"{key} = 'valid'"})
    assert in_order(config_for(entries, {key: {}}))[key].tolist() == ["valid", "valid"]
    entries = [entry | {"annotations": "numbers"} for entry in entries]
    assert in_order(config_for(entries, {key: {}}))[key].tolist() == [0, 1]


def test_paraphrases_are_drawn_by_the_seed(labelled):
    prompts = {"task 0": ["first", "second", "third"]}
    config = config_with(labelled, prompts=prompts)
    found = samples(config, 3000)
    is_own = found["task_index"] == 0
    shares = np.array(list(Counter(found["task"][is_own]).values())) / is_own.sum()
    np.testing.assert_allclose(shares, [1 / 3] * 3, atol=0.05)
    assert set(found["task"][~is_own]) == {"task 1", "task 2"}
    assert samples(config, 300)["task"].tolist() == found["task"][:300].tolist()
    held_out = config_with(labelled, prompts=prompts, validation_episodes=[0])
    assert set(in_order(held_out, split="validation")["task"]) == {"task 0", "task 1"}
    with pytest.raises(ingest.ConfigError, match=r"prompts lists 'task0'.*'task 0'"):
        samples(config_with(labelled, NUMBERS, prompts={"task0": ["first"]}))
