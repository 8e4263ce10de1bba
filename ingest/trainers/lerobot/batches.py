"""Turns our samples and batches into those that LeRobot's own loader would give."""

from dataclasses import dataclass
from typing import Any

import torch

from ingest.trainers.batches import Batch, Sample, as_tensors


@dataclass(frozen=True)
class Form:
    """The ways in which LeRobot's samples differ from ours."""

    squeezed: list[str]  # A video's window of one step has no time axis.
    floats: list[str]  # Cameras in 0..1: those stored as images, and before LeRobot 0.6 all.
    ours: list[str]  # Keys that LeRobot does not have.
    masks: dict[str, str]  # By optional camera, the key under which the policy reads its mask.
    padding: dict[str, list[float]]  # By padded stream, what replaces the zeros.
    batch_axes: int = 1

    def __call__(self, batch: Batch) -> Batch:
        masks = {mask: batch[f"{key}_mask"] for key, mask in self.masks.items()}
        batch = {key: value for key, value in batch.items() if key not in self.ours} | masks
        batch |= {key: batch[key].squeeze(self.batch_axes) for key in self.squeezed}
        for key, padding in self.padding.items():
            values, is_real = batch[key], batch[f"{key}_dim_mask"]
            between = [1] * (values.ndim - is_real.ndim)
            is_real = is_real.reshape(*is_real.shape[:-1], *between, -1)
            batch[key] = torch.where(is_real, values, values.new_tensor(padding))
        return batch | {key: batch[key].float() / 255 for key in self.floats}


@dataclass(frozen=True)
class Augment:
    form: Form
    cameras: list[str]
    transforms: Any

    def __call__(self, sample: Sample) -> Sample:
        sample = self.form(as_tensors(sample))
        return sample | {key: self.transforms(sample[key]) for key in self.cameras}


class TaskNumbers:
    """Makes `task_index` count the tasks of a whole mixture. Text that is no task gets -1."""

    def __init__(self, meta: Any) -> None:
        self._numbers = meta.tasks["task_index"].to_dict()

    def __call__(self, batch: Batch) -> Batch:
        numbers = [self._numbers.get(task, -1) for task in batch["task"]]
        return batch | {"task_index": batch["task_index"].new_tensor(numbers)}


class LanguageColumns:
    """Adds one dataset's language columns, which hold lists of dicts, from LeRobot's own table."""

    def __init__(self, dataset: Any) -> None:
        keys = [key for key, own in dataset.meta.features.items() if own["dtype"] == "language"]
        self._table = dataset.hf_dataset.select_columns(keys)
        self._rows = dataset.absolute_to_relative_idx

    def __call__(self, batch: Batch) -> Batch:
        indices = batch["index"].tolist()
        return batch | dict(
            self._table[[self._rows[i] for i in indices] if self._rows else indices]
        )
