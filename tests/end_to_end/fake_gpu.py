"""Importing this makes the CPU stand in for the GPU that Ray has given to this process, if any."""

import os

import numpy as np
import torch
from torchcodec import decoders

_devices = set()
_decoder, _converter = decoders.VideoPacketDecoder, decoders.ColorConverter


def _decoder_on_cpu(stream, device):
    _devices.add(f"{device}:{os.environ['CUDA_VISIBLE_DEVICES']}")
    return _decoder(stream, "cpu")


def add_devices(values, rng):
    """Adds the devices for which this process has opened decoders to each sample."""
    return values | {"devices": np.full(len(values["position"]), " ".join(sorted(_devices)))}


if os.environ.get("CUDA_VISIBLE_DEVICES"):
    torch.cuda.is_available = lambda: True
    decoders.VideoPacketDecoder = _decoder_on_cpu
    decoders.ColorConverter = lambda device: _converter("cpu")
