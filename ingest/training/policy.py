"""A small policy that predicts a chunk of actions from cameras and state."""

import math
from typing import Any

import torch
from torch import nn

import ingest

_NOT_OBSERVED = ("timestamp", "next.", "annotation.")


class ChunkPolicy(nn.Module):
    """The default `train.model`, and an example of one: calling it on a batch returns the loss.

    Numbers pass through asinh, so that robots in degrees and in radians train together even without
    statistics.

    Args:
        description: The result of `ingest.describe`.
        action: The stream to predict. By default "actions", or else "action".
        width: The width of the hidden layers.

    Raises:
        ConfigError: There is no such stream of numbers, or no other stream to predict it from.
    """

    def __init__(self, description: dict[str, Any], action: str | None = None, width: int = 256):
        super().__init__()
        kinds, shapes = description["streams"], description["shapes"]
        numbers = [name for name, kind in kinds.items() if kind == "number"]
        self.action = action or ("actions" if "actions" in kinds else "action")
        self.cameras = {name: kind for name, kind in kinds.items() if kind in ("rgb", "depth")}
        self.states = [n for n in numbers if n != self.action and not n.startswith(_NOT_OBSERVED)]
        if self.action not in numbers or not (self.cameras or self.states):
            raise ingest.ConfigError(
                f"The policy predicts a stream of numbers named {self.action!r} from the other "
                f"streams, which are {list(kinds)}. Add what is missing to sample.streams, or name "
                "the stream to predict in train.model_args.action."
            )
        self.chunk_shape = tuple(shapes[self.action])
        self.eye = nn.Sequential(
            nn.Conv2d(3, 16, 8, stride=8),
            nn.GELU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.GroupNorm(4, 32),
            nn.GELU(),
            nn.Conv2d(32, 32, 3, stride=2, padding=1),
            nn.GELU(),
            nn.AdaptiveAvgPool2d(3),
        ).requires_grad_(bool(self.cameras))
        inputs = sum(math.prod(shapes[name][:-3]) * 32 * 9 for name in self.cameras)
        inputs += sum(math.prod(shapes[name]) for name in self.states)
        self.head = nn.Sequential(
            nn.Linear(inputs, width),
            nn.GELU(),
            nn.Linear(width, width),
            nn.GELU(),
            nn.Linear(width, math.prod(self.chunk_shape)),
        )

    @property
    def action_stream(self) -> str:
        """The stream that `predict` returns, for `load_policy`."""
        return self.action

    @property
    def input_streams(self) -> list[str]:
        """The streams that `predict` reads, for `load_policy`."""
        return [*self.cameras, *self.states]

    def predict(self, batch: dict[str, Any]) -> torch.Tensor:
        """Returns a batch's action chunks, in the units of the action stream."""
        return self._chunk(batch).sinh()

    def forward(self, batch: dict[str, Any]) -> torch.Tensor:
        """Returns the mean error over the steps and dimensions that are not padding."""
        target = batch[self.action].float().asinh()
        real = torch.ones_like(target)
        if (is_pad := batch.get(f"{self.action}_is_pad")) is not None:
            real *= ~is_pad.view(*is_pad.shape, *[1] * (target.ndim - 2))
        if (dims := batch.get(f"{self.action}_dim_mask")) is not None:
            real *= dims.view(len(dims), *[1] * (target.ndim - 2), -1)
        error = nn.functional.smooth_l1_loss(self._chunk(batch), target, reduction="none", beta=0.1)
        return (error * real).sum() / real.sum().clamp(min=1)

    def _chunk(self, batch: dict[str, Any]) -> torch.Tensor:
        count = len(batch[self.input_streams[0]])
        inputs = [batch[name].float().asinh() for name in self.states]
        for name, kind in self.cameras.items():
            frames = batch[name].flatten(0, -4).float()
            frames = frames.mul_(2 / 255).sub_(1) if kind == "rgb" else (frames / 1000).log1p()
            inputs.append(self.eye(frames.expand(-1, 3, -1, -1)))
        features = torch.cat([part.reshape(count, -1).float() for part in inputs], dim=1)
        return self.head(features).float().view(count, *self.chunk_shape)
