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
from ingest.trainers.launcher import moved

TESTED = "Isaac-GR00T N1.7 at commit 376ba89"
Modalities = Mapping[str, Any]  # GR00T's ModalityConfig for "video", "state", "action", "language".
OF_SIZE = "@"  # Joins a camera's name and a frame size, where datasets have unlike sizes.


@dataclass(frozen=True)
class AsStep:
    """Makes a sample into the fields of GR00T's `VLAStepData`."""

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
    """A camera's window as [T, H, W, C], from whichever of its streams the dataset has."""
    if name not in sample:
        name = next(k for k in sample if k.startswith(name + OF_SIZE) and sample.get(f"{k}_mask"))
    return np.moveaxis(sample[name], -3, -1)


class Collation:
    """Splits GR00T's collator into `one`, for the workers, and `join`, for the trainer."""

    def __init__(self, collator: Any, examples: Sequence[Sample]) -> None:
        """`examples` are the processor's results for each combination of frame sizes.

        Raises:
            SetupError: For the examples, the two parts do not give what the collator gives.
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
        counts = {len(self._collator([own])["inputs"]["pixel_values"]) for own in examples}
        self._patches, self._is_ragged = max(counts), len(counts) > 1
        found = self.join(torch.utils.data.default_collate([self.one(own) for own in examples]))
        try:
            torch.testing.assert_close(found, dict(collator(list(examples))), rtol=0, atol=0)
        except AssertionError as error:
            raise moved(f"its collator makes other batches ({error})", TESTED) from None

    def one(self, processed: Sample) -> Sample:
        """Collates a single sample, into values that have the same shapes in all samples."""
        inputs = dict(self._collator([processed])["inputs"])
        patches, grid = inputs.pop("pixel_values"), inputs.pop("image_grid_thw")
        if missing := self._patches - len(patches):
            patches = torch.nn.functional.pad(patches, (0, 0, 0, missing))
        del inputs["attention_mask"]
        tokens = inputs.pop("input_ids").numpy().tobytes().hex()  # Only text may vary in length.
        own = {"pixel_values": patches, "image_grid_thw": grid, "input_ids": tokens}
        return {key: value[0] for key, value in inputs.items()} | own

    def join(self, inputs: Batch) -> Batch:
        """Makes a batch of `one`'s results into what the collator gives for the same samples."""
        patches, grid = inputs["pixel_values"], inputs["image_grid_thw"]
        if self._is_ragged:
            counts = grid.prod(-1).sum(-1, keepdim=True)
            patches = patches[torch.arange(self._patches, device=grid.device) < counts]

        rows = [np.frombuffer(bytes.fromhex(own), np.int64) for own in inputs["input_ids"]]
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
        channels, device = len(self._mean), patches.device
        frames = patches.view(-1, channels, 1, patches.shape[-1] // channels)
        frames = frames.expand(-1, -1, self._repeats, -1)
        if device.type == "cpu":  # NumPy asks for huge pages, which are much faster to get.
            pixels = torch.from_numpy(np.empty(frames.shape, np.float32))
        else:
            pixels = torch.empty(frames.shape, dtype=torch.float32, device=device)
        return (
            pixels.copy_(frames).sub_(self._mean.to(device)).div_(self._std.to(device)).flatten(1)
        )


@dataclass
class Processed:
    """Runs GR00T's processor on a sample. `step` makes a `VLAStepData` of its fields."""

    processor: Callable[[list[dict[str, Any]]], Sample]
    step: Callable[..., Any]
    fields: AsStep

    def __call__(self, sample: Sample) -> Sample:
        content = self.step(**self.fields(sample))
        return self.processor([{"type": "episode_step", "content": content}])


@dataclass
class Collated:
    """All that the workers do to a sample."""

    process: Callable[[Sample], Sample]
    collation: Collation

    def __call__(self, sample: Sample) -> Sample:
        return self.collation.one(self.process(sample))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Runs in a worker, which has one core. OpenCV would start a thread for each core."""
        import cv2

        cv2.setNumThreads(0)
        vars(self).update(state)
