"""Models for the tests of serving."""

import torch


class Oracle(torch.nn.Module):
    """Keeps the batch that it is given, and predicts the chunk that a test has put in `answer`."""

    def __init__(self, description, inputs=None, action=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.answer = torch.zeros(1, *description["shapes"][action or "actions"])
        if inputs is not None:
            self.input_streams = inputs
        if action:
            self.action_stream = action

    def forward(self, batch):
        return self.weight.square().sum()

    def predict(self, batch):
        self.batch = batch
        return self.answer


class Linear(torch.nn.Linear):
    """It has the weights of tests/stored/run-1, and reads the task."""

    def __init__(self, description):
        super().__init__(2, 1, bias=False)

    def forward(self, batch):
        return self.weight.sum()

    def predict(self, batch):
        return super().forward(batch["state"][:, :2]).expand(1, 4, 3) * len(batch["task"][0])


class OnlyALoss(Oracle):
    predict = None
