"""What the tests of several launchers share."""

import json

import numpy as np
import pyarrow.parquet as pq

import ingest
from tests.support import data_file, with_images

TOP, SIDE = CAMERAS = "observation.images.top", "observation.images.side"
STILL = "observation.images.still"
ONE_WORKER, IN_PROCESS = "--ingest.loader.decode_workers=1", "--ingest.loader.decode_workers=0"
QUIET = ["--policy.device=cpu", "--policy.push_to_hub=false", "--trackio.enable=false"]
SMALL_ACT = [
    *["--policy.type=act", "--policy.pretrained_backbone_weights=null", "--batch_size=8"],
    *["--policy.chunk_size=5", "--policy.n_action_steps=5", "--policy.dim_model=32"],
    *["--policy.dim_feedforward=32", "--policy.n_encoder_layers=1", "--policy.use_vae=false"],
    *QUIET,
]


def with_an_image_camera(root):
    frames = np.random.default_rng(0).integers(0, 256, (80, 64, 96, 3), np.uint8)
    names = ["height", "width", "channels"]
    with_images(root, STILL, frames, "PNG", shape=[64, 96, 3], names=names)
    # OpenTau learns from the file itself which columns are images.
    note = json.dumps({"info": {"features": {STILL: {"_type": "Image"}}}})
    table = pq.read_table(data_file(root)).replace_schema_metadata({"huggingface": note})
    pq.write_table(table, data_file(root))
    return root


def seen(folder, rank=0, trains=True):
    lines = map(json.loads, (folder / f"seen-{rank}.jsonl").read_text().splitlines())
    return [line for line in lines if line["trains"] == trains]


def shown(run, step, *overrides):
    """Returns `ingest.show` of a step, and its samples' dataset, episode and frame."""
    report = ingest.show(run, step, overrides=overrides)
    return report, [(s["dataset"], s["episode_index"], s["frame_index"]) for s in report.samples]


def samples_in(lines):
    return [tuple(sample) for line in lines for sample in line["samples"]]
