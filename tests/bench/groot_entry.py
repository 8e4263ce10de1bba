"""Starts GR00T's launcher on three cameras and relative joints. It runs in GR00T's environment.

The tokenizer has to be downloaded, so both loaders get a stand-in. The augmentation is that of
GR00T's `examples/finetune.sh`. Small shards let the stock loader reach its steady rate sooner.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from ingest.trainers.groot.adapter import run
from ingest.trainers.launcher import launch
from tests.trainers.groot.pins import qwen_processor

SLICES = {"arms": {"start": 0, "end": 12}, "grippers": {"start": 12, "end": 14}}
MODALITY = {
    "state": SLICES,
    "action": SLICES,
    "video": {f"cam{number}": {} for number in range(3)},
    "annotation": {"human.task_description": {"original_key": "task_index"}},
}

if __name__ == "__main__":
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # On import it would ask for its latest release.
    from gr00t.configs.data.embodiment_configs import register_modality_config
    from gr00t.data.types import (
        ActionConfig,
        ActionFormat,
        ActionRepresentation,
        ActionType,
        ModalityConfig,
    )
    from gr00t.model.gr00t_n1d7 import processing_gr00t_n1d7 as processing

    actions = [
        ActionConfig(ActionRepresentation[name], ActionType.NON_EEF, ActionFormat.DEFAULT)
        for name in ("RELATIVE", "ABSOLUTE")
    ]
    register_modality_config(
        {
            "video": ModalityConfig([0], list(MODALITY["video"])),
            "state": ModalityConfig([0], list(SLICES)),
            "action": ModalityConfig(list(range(16)), list(SLICES), action_configs=actions),
            "language": ModalityConfig([0], ["annotation.human.task_description"]),
        }
    )
    processing.build_processor = lambda *_: qwen_processor()
    root, batch_size, workers, *ours = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        base, data = Path(scratch, "base"), Path(scratch, "av1")
        processing.Gr00tN1d7Processor(
            {},
            use_albumentations=True,
            use_percentiles=True,
            color_jitter_params={
                "brightness": 0.3,
                "contrast": 0.4,
                "saturation": 0.5,
                "hue": 0.08,
            },
            max_state_dim=132,
            max_action_dim=132,
        ).save_pretrained(base)
        shutil.copytree(Path(root, "meta"), data / "meta")
        (data / "meta/modality.json").write_text(json.dumps(MODALITY))
        for name in ("data", "videos"):
            (data / name).symlink_to(Path(root, name).absolute())
        sys.argv[1:] = [
            *[f"--base-model-path={base}", f"--dataset-path={data}", "--shard-size=64"],
            *[f"--global-batch-size={batch_size}", f"--dataloader-num-workers={workers}"],
            *["--embodiment-tag=NEW_EMBODIMENT", *ours],
        ]
        launch(run)
