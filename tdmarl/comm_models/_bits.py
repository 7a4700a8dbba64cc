"""Sending numbers in a few bits each.

A number `x` is squeezed to `x / (1 + |x|)`, and the interval from -1 to 1 is cut into equal levels.
So no scale needs to be known, one bit gives -1 or 1, and more bits come ever closer to `x`. A
number without a bit has a single level, and arrives as 0.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

MOST_BITS = 16  # for one number


def spread(bits: int, numbers: int, most: int = MOST_BITS) -> list[int]:
    """Each number's bits, as evenly as possible. The first numbers get any that are left over."""
    each, left = divmod(bits, numbers)
    return [min(most, each + (number < left)) for number in range(numbers)]


class Quantizer(nn.Module):
    """Rounds a packet to its levels, and turns it into bytes and back.

    Args:
        widths: the bits of each number.
        is_gated: a first bit says whether the agent speaks. If it doesn't, all bits are 0.
    """

    levels: Tensor

    def __init__(self, widths: Sequence[int], *, is_gated: bool) -> None:
        super().__init__()
        self.widths, self.is_gated = tuple(widths), is_gated
        self.bits = sum(widths) + is_gated
        self.register_buffer("levels", 2.0 ** torch.tensor(self.widths), persistent=False)

    def forward(self, packets: Tensor) -> Tensor:
        """The gradient is that of a tanh that levels off at the largest value."""
        packets = packets.float()
        if max(self.widths) == 1:  # the same in fewer operations
            top = self.levels - 1
            rounded, smooth = top.where(packets >= 0, -top), top * packets.tanh()
        else:
            rounded, top = self._values(self._indices(packets.detach())), self.levels - 1
            smooth = top * (packets / top.clamp(min=1)).tanh()
        return rounded + (smooth - smooth.detach()) if packets.requires_grad else rounded

    def _indices(self, packets: Tensor) -> Tensor:
        squeezed = packets / (1 + packets.abs())
        return ((squeezed + 1) / 2 * self.levels).floor().minimum(self.levels - 1)

    def _values(self, indices: Tensor) -> Tensor:
        centres = 2 * indices + 1 - self.levels  # in units of 1 / levels
        if not any(self.widths):  # the gate has the only bit, so to speak is the whole message
            return torch.ones_like(centres)
        return centres / (self.levels - centres.abs())

    @property
    def bytes(self) -> int:
        return -(-self.bits // 8)

    def _places(self, device: torch.device) -> Tensor:
        """`[bits, numbers]`: what each bit adds to each number's level. High bits come first."""
        bits = [(i, 2.0**n) for i, width in enumerate(self.widths) for n in reversed(range(width))]
        numbers = range(len(self.widths))
        rows = [[x * (i == j) for j in numbers] for i, x in [(0, 0.0)] * self.is_gated + bits]
        return torch.tensor(rows, device=device)

    def packed(self, packets: Tensor) -> Tensor:
        """`[..., bytes]` of uint8, for packets that have been rounded."""
        places = self._places(packets.device)
        shifted = (self._indices(packets) @ (places > 0).float().T) / places.sum(-1).clamp(min=1)
        bits = shifted.floor() - 2 * (shifted / 2).floor()
        if self.is_gated:
            speaks = (packets.abs().sum(-1, keepdim=True) > 0).float()
            bits = torch.cat([speaks, bits[..., 1:] * speaks], -1)
        octets = F.pad(bits, (0, -self.bits % 8)).unflatten(-1, (self.bytes, 8))
        return (octets * _powers(packets.device)).sum(-1).to(torch.uint8)

    def unpacked(self, octets: Tensor) -> Tensor:
        """The reverse of `packed`."""
        shifted = octets.float()[..., None] / _powers(octets.device)
        bits = (shifted.floor() - 2 * (shifted / 2).floor()).flatten(-2)[..., : self.bits]
        values = self._values(bits @ self._places(octets.device))
        return values * bits[..., :1] if self.is_gated else values


def _powers(device: torch.device) -> Tensor:
    return torch.tensor([128.0, 64, 32, 16, 8, 4, 2, 1], device=device)
