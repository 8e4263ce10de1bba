"""A worker imports torch only to scale a frame."""

import subprocess
import sys

import pytest

from ingest.samples.cameras import scaler
from ingest.samples.pipeline import Pipeline
from ingest.samples.report import Report
from tests.support import NUMBERS, TOP, config_for, samples, saved

WORKER = """
import sys
import ingest
from ingest.graph import tables
from ingest.samples.maker import BlockMaker
from ingest.samples.pipeline import Pipeline
from ingest.samples.report import Report

for path, will_decode in zip(sys.argv[1:], [True, False], strict=True):
    pipeline, report = Pipeline(ingest.load_config(path)), Report()
    maker = BlockMaker(pipeline.catalog, pipeline.transforms, uses_caches=True)
    maker.warm_up(will_decode)
    tables.to_table(maker.make(pipeline.plan.samples(0, 8), report))
    print(report.cached_frames == report.frames, "torch" in sys.modules)
"""
SCALED = {TOP: {"size": [20, 20]}}
UNSCALED = {
    TOP: {},
    "padded": {"source": TOP, "size": [96, 96]},
    "cropped": {"source": TOP, "size": [32, 32], "fit": "crop"},
}


def test_stored_sizes_and_cached_frames_need_no_torch(marked, tmp_path):
    numbers = NUMBERS | {"actions": NUMBERS["actions"] | {"delta": "state", "pad_to": 8}}
    paths = []
    for name, cameras in {"unscaled": UNSCALED, "scaled": SCALED}.items():
        (tmp_path / name).mkdir()
        config = config_for(marked, numbers | cameras, cache_dir=str(tmp_path / name / "cache"))
        paths.append(saved(config, tmp_path / name))
    samples(config, 8)
    printed = subprocess.check_output([sys.executable, "-c", WORKER, *paths], text=True)
    assert printed.splitlines() == ["False False", "True False"]


def test_only_scaling_makes_a_worker_import_torch_early(marked):
    assert scaler.scales_frames(Pipeline(config_for(marked, UNSCALED | SCALED)).catalog)
    assert not scaler.scales_frames(Pipeline(config_for(marked, UNSCALED)).catalog)


@pytest.mark.parametrize(("streams", "is_shared"), [(SCALED, False), ({TOP: {}}, True)])
def test_other_kernels_of_torch_share_only_unscaled_frames(marked, monkeypatch, streams, is_shared):
    config, report = config_for(marked, streams), Report()
    samples(config, 8, reuses_cache=True)
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    scaler.scaler_identity.cache_clear()
    samples(config, 8, report, reuses_cache=True)
    scaler.scaler_identity.cache_clear()
    assert report.cached_frames == (8 if is_shared else 0)


def test_the_cache_key_names_the_torch_that_is_imported():
    import torch

    assert torch.__version__ in scaler.scaler_identity()
