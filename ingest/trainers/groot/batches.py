"""Runs GR00T's processor and collator on each sample in the workers, and joins their results.

The collator's `pixel_values` are float32, with each frame repeated to fill a temporal patch: eight
times the size of the frames. So the workers' collator leaves its patches as bytes. They are scaled
and repeated in the batch, on the trainer's device, to the same values.
"""

import copy
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ingest.trainers.batches import Batch, Sample
from ingest.trainers.launcher import incompatible_release

TESTED = "Isaac-GR00T N1.7 at commit 376ba89"
Modalities = Mapping[str, Any]  # GR00T's ModalityConfig for "video", "state", "action", "language".
SIZE_SEPARATOR = "@"  # Joins a camera's name and a frame size, where datasets have unlike sizes.


@dataclass(frozen=True)
class StepFields:
    """Converts a sample into the fields of GR00T's `VLAStepData`."""

    modalities: Modalities
    from_task: Sequence[bool]  # By dataset: whether its text is the task.
    prompts: Sequence[Mapping[str, Sequence[str]]]  # By dataset.

    def __call__(self, sample: Sample) -> dict[str, Any]:
        def numbers(modality: str) -> dict[str, np.ndarray]:
            keys = self.modalities[modality].modality_keys
            windows = {key: sample[f"{modality}.{key}"] for key in keys}
            return {key: w.reshape(len(w), -1).astype(np.float32) for key, w in windows.items()}

        views = self.modalities["video"].modality_keys
        return {
            "images": {view: list(_frames(sample, f"video.{view}")) for view in views},
            "states": numbers("state"),
            "actions": numbers("action"),
            "text": self._text(sample),
        }

    def _text(self, sample: Sample) -> str:
        if self.from_task[sample["dataset_index"]]:
            return str(sample["task"])  # The loader has paraphrased it.
        text = str(sample[self.modalities["language"].modality_keys[0]])
        paraphrases = self.prompts[sample["dataset_index"]].get(text)
        return random.choice(paraphrases) if paraphrases else text


def _frames(sample: Sample, name: str) -> np.ndarray:
    """Returns a camera's window as [T, H, W, C], from whichever of its streams the dataset has."""
    if name not in sample:
        prefix = name + SIZE_SEPARATOR
        name = next(key for key in sample if key.startswith(prefix) and sample.get(f"{key}_mask"))
    return np.moveaxis(sample[name], -3, -1)


def process_sample(processor: Any, step: Any, fields: StepFields, sample: Sample) -> Sample:
    """Runs GR00T's processor on a sample. `step` makes a `VLAStepData` of the sample's fields."""
    return dict(processor([{"type": "episode_step", "content": step(**fields(sample))}]))


class SplitCollator:
    """GR00T's collator in two parts: `collate_one` for the workers, and `join` for the trainer."""

    def __init__(self, collator: Any, examples: Sequence[Sample]) -> None:
        """Splits `collator`, and tries it on `examples`: processed samples of every frame size.

        Raises:
            SetupError: The two parts do not give what the collator gives.
        """
        images, tokenizer = collator.processor.image_processor, collator.processor.tokenizer
        self._mean, self._std = (
            torch.tensor(values).view(-1, 1, 1) * (1.0 / images.rescale_factor)
            for values in (images.image_mean, images.image_std)
        )
        self._repeats, self._pad_token = images.temporal_patch_size, tokenizer.pad_token_id
        self._collator = copy.copy(collator)
        self._collator.processor = copy.copy(collator.processor)
        as_bytes = self._collator.processor.image_processor = copy.copy(images)
        as_bytes.do_rescale, as_bytes.do_normalize, as_bytes.temporal_patch_size = False, False, 1
        counts = {len(self._collator([e])["inputs"]["pixel_values"]) for e in examples}
        self._patches, self._is_ragged = max(counts), len(counts) > 1
        ours = self.join(torch.utils.data.default_collate([*map(self.collate_one, examples)]))
        try:
            torch.testing.assert_close(ours, dict(collator(list(examples))), rtol=0, atol=0)
        except AssertionError as error:
            raise incompatible_release(
                f"its collator makes other batches ({error})", TESTED
            ) from None

    def collate_one(self, processed: Sample) -> Sample:
        """Collates a single sample, into values that have the same shapes in all samples."""
        inputs = dict(self._collator([processed])["inputs"])
        patches, grid = inputs.pop("pixel_values"), inputs.pop("image_grid_thw")
        if missing := self._patches - len(patches):
            patches = torch.nn.functional.pad(patches, (0, 0, 0, missing))
        del inputs["attention_mask"]
        tokens = inputs.pop("input_ids").numpy().tobytes().hex()  # Only text may vary in length.
        unbatched = {"pixel_values": patches, "image_grid_thw": grid, "input_ids": tokens}
        return {key: value[0] for key, value in inputs.items()} | unbatched

    def join(self, inputs: Batch) -> Batch:
        """Converts a batch of `collate_one`'s results into the collator's batch."""
        patches, grid = inputs["pixel_values"], inputs["image_grid_thw"]
        if self._is_ragged:
            counts = grid.prod(-1).sum(-1, keepdim=True)
            patches = patches[torch.arange(self._patches, device=grid.device) < counts]

        rows = [np.frombuffer(bytes.fromhex(text), np.int64) for text in inputs["input_ids"]]
        lengths = np.array([len(row) for row in rows])
        is_token = np.arange(lengths.max(), 0, -1) <= lengths[:, None]  # GR00T pads on the left.
        tokens = np.full(is_token.shape, self._pad_token)
        tokens[is_token] = np.concatenate(rows)
        joined = {
            "pixel_values": self._pixel_values(patches),
            "image_grid_thw": grid.flatten(0, 1),
            "input_ids": torch.from_numpy(tokens),
            "attention_mask": torch.from_numpy(is_token).long(),
        }
        return {"inputs": inputs | joined}

    def _pixel_values(self, patches: torch.Tensor) -> torch.Tensor:
        """Repeats uint8 patches over time and normalises them, with a single allocation."""
        channels, device = len(self._mean), patches.device
        frames = patches.view(-1, channels, 1, patches.shape[-1] // channels)
        frames = frames.expand(-1, -1, self._repeats, -1)
        if device.type == "cpu":  # NumPy asks for huge pages, which are much faster to allocate.
            pixels = torch.from_numpy(np.empty(frames.shape, np.float32))
        else:
            pixels = torch.empty(frames.shape, dtype=torch.float32, device=device)
        pixels.copy_(frames).sub_(self._mean.to(device)).div_(self._std.to(device))
        return pixels.flatten(1)


@dataclass
class WorkerTransform:
    """Processes and collates one sample."""

    process: Callable[[Sample], Sample]
    collator: SplitCollator

    def __call__(self, sample: Sample) -> Sample:
        return self.collator.collate_one(self.process(sample))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Limits OpenCV to one thread in the worker that unpickles this, which has one core."""
        import cv2

        cv2.setNumThreads(0)
        vars(self).update(state)
