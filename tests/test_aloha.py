import json
import re

import numpy as np
import pytest
from ruamel.yaml import YAML

import ingest
from tests.support import ROOT

VECTOR = np.float32([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.25, -0.1, -0.2, -0.3, -0.4, -0.5, -0.6, 0.75])
JOINTS = [0.1, -0.2, -0.3, 0.4, 0.5, 0.6], [-0.1, 0.2, 0.3, -0.4, -0.5, -0.6]


def test_values_are_those_of_openpis_aloha_inputs():
    found = ingest.aloha.to_openpi({"state": VECTOR[None], "actions": VECTOR[None, None]})
    np.testing.assert_allclose(
        found["state"][0], [*JOINTS[0], -0.513078, *JOINTS[1], 0.223328], atol=1e-5
    )
    np.testing.assert_allclose(
        found["actions"][0, 0], [*JOINTS[0], -0.640825, *JOINTS[1], 0.415325], atol=1e-5
    )
    np.testing.assert_allclose(
        ingest.aloha.actions_to_robot(found["actions"])[0, 0], VECTOR, atol=1e-6
    )
    for back in ingest.aloha.from_openpi(found).values():
        np.testing.assert_allclose(back.ravel(), VECTOR, atol=1e-5)
    with pytest.raises(ingest.ConfigError, match="14 wide"):
        ingest.aloha.to_openpi({"state": np.zeros((1, 7))})


def test_the_manuals_aloha_config_converts_before_it_normalises(tmp_path):
    (text,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/how-to/openpi.md").read_text(), re.S)
    identity = {"mean": [0] * 14, "std": [1] * 14}
    (stats := tmp_path / "norm_stats.json").write_text(
        json.dumps({"norm_stats": {"state": identity}})
    )
    config = ingest.parse_config(YAML(typ="safe").load(text), [f"sample.norm_stats={stats}"])
    observation = {"state": VECTOR, "base_0_rgb": np.zeros((8, 8, 3), np.uint8)}
    served = ingest.Preprocessor(config).observation(observation)["state"]
    np.testing.assert_allclose(served[:7], [*JOINTS[0], -0.513078], atol=1e-5)
