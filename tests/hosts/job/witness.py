"""A model that keeps, in its own state, every sample that it was trained on."""

import socket
import time

import torch
import torch.distributed as dist


def identify(batch):
    """Returns [episode, frame] of each sample, once its picture and its state agree on them."""
    bits = batch["top"][:, 1, 4:16:8, 4:96:8] > 127
    marked = (bits.long() << torch.arange(12)).sum(-1).flip(-1)
    assert marked.tolist() == batch["state"][:, :2].tolist()
    return marked.tolist()


class Model(torch.nn.Module):
    def __init__(self, description):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.history = []  # [episode, frame, host] of each sample.

    def forward(self, batch):
        ours = [[*sample, socket.gethostname()] for sample in identify(batch)]
        dist.all_gather_object(by_rank := [None] * dist.get_world_size(), ours)
        self.history += [sample for part in by_rank for sample in part]
        time.sleep(0.1)  # As if on a GPU, which leaves the cores to the other hosts.
        return self.weight.square()

    def get_extra_state(self):
        return list(self.history)

    def set_extra_state(self, state):
        self.history = state
