import enum

import torch


class Squash(enum.Enum):
    TANH = "tanh"


class Encoder(torch.nn.Module):
    def __init__(self, spec, squash):
        super().__init__()
        self.squash = {Squash.TANH: torch.tanh}[squash]

    def forward(self, observation):
        return self.squash(observation)
