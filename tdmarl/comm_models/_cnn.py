"""A convolutional encoder sized to its image."""

import math

import torch
from torch import Tensor, nn

from tdmarl._utils import Reading

_MIN_SIDE = 8


def channels_of(shape: torch.Size, reading: Reading) -> str:
    """`"first"` or `"last"`, by the rule that `Reading` states."""
    if reading.channels != "auto" or len(shape) < 3:
        return "first" if reading.channels == "first" else "last"
    first, middle, last = shape[-3:]
    if reading.version > 1 and (first == middle) != (middle == last):
        return "first" if middle == last else "last"
    return "first" if first < min(middle, last) else "last"


def is_image(shape: torch.Size, dtype: torch.dtype, channels: str) -> bool:
    """A grid of at least 8 by 8 cells: with channels, a stack of those, or grey bytes."""
    if len(shape) not in (2, 3, 4) or (len(shape) == 2 and dtype != torch.uint8):
        return False
    return min(_as_planes(torch.empty(1, *shape, device="meta"), channels).shape[-2:]) >= _MIN_SIDE


def _as_planes(images: Tensor, channels: str) -> Tensor:
    """`[n, C, H, W]`."""
    if images.ndim == 3:
        return images.unsqueeze(1)
    return (images.movedim(-1, -3) if channels == "last" else images).flatten(1, -3)


class CNN(nn.Module):
    """Halves an image until it has at most 7 cells a side, then maps it to `width` features."""

    def __init__(self, shape: torch.Size, layout: str, width: int = 128) -> None:
        super().__init__()
        self.shape, self.layout, self.width = shape, layout, width
        channels, *sides = _as_planes(torch.empty(1, *shape, device="meta"), layout).shape[1:]
        layers: list[nn.Module] = []
        while max(sides) > 7:
            stride = 4 if not layers and min(sides) >= 64 else 2
            outputs = min(16 * 2 ** (len(layers) // 2), 64)
            layers += [nn.Conv2d(channels, outputs, 2 * stride - 1, stride, stride - 1), nn.ReLU()]
            channels, sides = outputs, [math.ceil(side / stride) for side in sides]
        head = nn.Linear(channels * math.prod(sides), width)
        self.layers = nn.Sequential(*layers, nn.Flatten(), head, nn.ReLU())
        for layer in self.layers:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.orthogonal_(layer.weight, math.sqrt(2))
                nn.init.zeros_(layer.bias)  # type: ignore[arg-type]

    def forward(self, images: Tensor) -> Tensor:
        """`[*batch, *shape]` floats to `[*batch, width]`."""
        features = self.layers(_as_planes(images.reshape(-1, *self.shape), self.layout))
        return features.view(*images.shape[: -len(self.shape)], self.width)
