"""The task table against the episodes' own lists of tasks."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ingest
from tests.support import (
    config_for,
    data_file,
    edit_column,
    episode_table,
    in_order,
    marked_episode,
)

STACK, OPEN = "stack the cups", "open the drawer"


@pytest.fixture(params=["v2.1", "v3.0"])
def dataset(request, tmp_path):
    """Makes two episodes of two rows, from a task table, the rows' numbers and the lists."""

    def make(table, numbers, lists):
        root = tmp_path / "d"
        episodes = [marked_episode(e, 2, cameras=()) for e in range(2)]
        ingest.write_dataset(root, episodes, 30, version=request.param, episodes_per_data_file=1)
        for episode, number in enumerate(numbers):
            edit_column(data_file(root, episode), "task_index", lambda _, n=number: [n, n])
        tasks = [{"task_index": number, "task": text} for number, text in table]
        if request.param == "v3.0":
            pq.write_table(pa.Table.from_pylist(tasks), root / "meta/tasks.parquet")
            edit_column(episode_table(root), "tasks", lambda _: lists)
            return root
        listed = [
            {"episode_index": e, "length": 2, "tasks": tasks} for e, tasks in enumerate(lists)
        ]
        for name, lines in (("tasks", tasks), ("episodes", listed)):
            (root / f"meta/{name}.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return root

    return make


def tasks_of(root, **entry):
    return in_order(config_for({"path": root, **entry}))["task"][::2].tolist()


def test_one_number_for_two_texts(dataset):
    root = dataset([(0, STACK), (0, OPEN)], [0, 0], [[STACK], [OPEN]])
    for entry in ({}, {"task_from": "task_table"}):
        with pytest.raises(ingest.DataError, match=f"{STACK}.*{OPEN}.*task_from: episode_table"):
            tasks_of(root, **entry)
    (verdict,) = ingest.check(root).datasets
    assert verdict.fix == {"task_from": "episode_table"}
    assert tasks_of(root, **verdict.fix) == [STACK, OPEN]


@pytest.mark.parametrize("table", [[(0, STACK), (1, OPEN)], [(0, STACK)]])
def test_a_list_that_lacks_the_rows_task(dataset, table, tmp_path):
    root = dataset(table, [0, 0], [[STACK], [OPEN]])
    with pytest.raises(ingest.DataError, match=f"episode 1: .*{STACK}.*{OPEN}.*task_from"):
        tasks_of(root)
    assert ingest.check(root).datasets[0].fix == {"exclude_episodes": [1]}
    assert tasks_of(root, task_from="task_table") == [STACK, STACK]
    assert tasks_of(root, task_from="episode_table") == [STACK, OPEN]
    config = config_for({"path": root, "task_from": "episode_table"})
    assert tasks_of(ingest.prepare(config, tmp_path / "out")["datasets"][0]["path"]) == [
        STACK,
        OPEN,
    ]


def test_lists_that_know_more_tasks_than_the_table(dataset):
    root = dataset([(0, "do something")], [0, 0], [[STACK], [OPEN]])
    with pytest.raises(ingest.DataError, match=r"do something.*task_from"):
        tasks_of(root)


@pytest.mark.parametrize(
    ("lists", "warns"),
    [
        ([[], []], False),
        ([None, None], False),
        ([[""], [OPEN]], False),
        ([[0], [1]], False),
        ([["task_0"], ["Task 1"]], False),
        ([["placeholder"], [OPEN, "valid"]], False),
        ([" Stack the  cups.", OPEN], False),
        ([["robot demonstration"], ["robot demonstration"]], True),
        ([["cups"], ["drawer"]], True),
    ],
)
def test_a_placeholder_task_is_no_mismatch(dataset, lists, warns):
    root = dataset([(0, STACK), (1, OPEN), (1, OPEN), (2, None)], [0, 1], lists)
    assert tasks_of(root) == [STACK, OPEN]
    assert bool(ingest.describe(config_for(root))["datasets"][0]["warnings"]) == warns


def test_the_configs_task_stands_in_only_for_a_missing_instruction(tmp_path):
    episodes = [{"action": np.zeros((2, 1)), "task": task} for task in ("n/a", "pour the tea")]
    ingest.write_dataset(tmp_path / "d", episodes, 10)
    found = in_order(config_for({"path": tmp_path / "d", "task": "fold the towel"}))
    assert found["task"].tolist() == ["fold the towel"] * 2 + ["pour the tea"] * 2
