"""The data states in tests/stored/rules-1.json were saved by release 0.1, after two batches."""

import json

import numpy as np
import pyarrow as pa
import pytest

import ingest
from ingest.plan.state_io import read_state
from tests.catalog.curation.support import add_column, config_with
from tests.support import NUMBERS, ROOT, plan_of, write_marked

RULES = {
    "recipe": {
        "where": "single > quantile_cont(single, 0.3) OVER ()",
        "frame_weight": "least(exp(single), 2)",
    },
    "case": {
        "where": "NOT isnan(gaps) AND length > (SELECT min(length) FROM episodes)",
        "frame_weight": "CASE WHEN gaps > 0.5 THEN 4 ELSE greatest(gaps, 0.1) END",
        "drop_idle": {"stream": "action"},
    },
    "float64": {"where": "wide > 0.3", "frame_weight": "least(exp(wide), 2)"},
}


def config_of(folder, name, scale=1):
    root, values = write_marked(folder / "d", [40, 60], cameras=()), np.arange(100) * 37 % 100 / 99
    add_column(root, "single", pa.array(values.astype("f4")), "float32")
    add_column(
        root, "gaps", pa.array(np.where(values > 0.9, np.nan, values).astype("f4")), "float32"
    )
    add_column(root, "wide", pa.array(values * scale), "float64")
    return config_with(root, NUMBERS, **RULES[name])


def stored(name):
    return json.loads((ROOT / "tests/stored/rules-1.json").read_text())[name]


@pytest.mark.parametrize("name", RULES)
def test_a_run_with_rules_resumes_with_the_same_samples(tmp_path, name):
    found = plan_of(config_of(tmp_path, name), read_state(stored(name)["state"])).samples(0, 192)
    assert (40 * found.episode_slot + found.frame).tolist() == stored(name)["next"]


def test_other_float64_weights_are_still_refused(tmp_path):
    with pytest.raises(ingest.ConfigError, match="has changed"):
        plan_of(config_of(tmp_path, "float64", 1.0001), read_state(stored("float64")["state"]))
