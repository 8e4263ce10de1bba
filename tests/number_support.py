"""Small datasets of numbers, and a comparison of what `check` and the loader make of them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from ruamel.yaml import YAML

import ingest
from ingest.samples.report import Report
from tests.support import data_file, edit_json, in_order

HERE = {"decode_workers": 0}


def counted(episode, length=12):
    """Each row is [episode, 100 × episode + row]."""
    rows = np.c_[np.full(length, episode), 100.0 * episode + np.arange(length)]
    return {"action": rows, "observation.state": rows.copy()}


def robot(root, episodes, names=None):
    """Stores each array in its own type. `names` has the dimensions' names by key."""
    ingest.write_dataset(
        root, [{k: np.zeros(v.shape, "f4") for k, v in e.items()} for e in episodes], 30
    )
    table = pq.read_table(data_file(root))
    for key in episodes[0]:
        values = np.concatenate([episode[key] for episode in episodes])
        column = pa.array(list(values) if values.ndim > 1 else values)
        table = table.set_column(table.column_names.index(key), key, column)
        declared = {"dtype": values.dtype.name, "names": (names or {}).get(key)}
        edit_json(root / "meta/info.json", lambda i, k=key, d=declared: i["features"][k].update(d))
    pq.write_table(table, data_file(root))
    return root


def with_lines(config, report):
    """Pastes a report's suggestion over the config, as a user would."""
    return ingest.parse_config(YAML(typ="safe").load(report.suggestion()) or config)


def assert_check_agrees(config, episodes):
    """These episodes are refused, skipped whole and listed, and the suggested lines cure them."""
    report = ingest.check(config)
    assert sorted({fault.episode for fault in report.datasets[0].faults}) == episodes
    assert report.usable == (not episodes)
    if not episodes:
        in_order(config)
        return report
    with pytest.raises(ingest.DataError, match=r"episode \d+: "):
        in_order(config)
    stored = set(range(report.datasets[0].episodes))
    if stored - set(episodes):
        lenient = ["mixture.on_error=skip", "mixture.max_skipped_episodes=9"]
        skipping, skips = ingest.parse_config(config, lenient), Report()
        delivered = in_order(skipping, report=skips)["episode_index"]
        assert set(delivered.tolist()) == stored - set(episodes)
        assert sorted({skipped.episode for skipped in skips.skipped}) == episodes
    fixed = with_lines(config, report)
    assert ingest.check(fixed).usable and len(in_order(fixed)["index"])
    return report
