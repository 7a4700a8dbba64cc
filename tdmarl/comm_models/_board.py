"""An encoder for boards and other small grids."""

import itertools
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F
from torchrl.data import TensorSpec

from tdmarl.errors import UsageError, check_range


class Board(nn.Module):
    """Describes each cell of a `[height, width, planes]` observation by the cells around it.

    All cells share the weights, so a pattern that is learnt in one place is known in all. Unlike
    the default CNN for images, this keeps every cell apart.

    Args:
        spec: one agent's observation spec.
        reach: how many cells away, in each direction, the first layer looks.
        channels: the width of each layer. Those after the first read one cell each.

    Examples:
        >>> import torch
        >>> from torchrl.data import Binary
        >>> Board(Binary(shape=(6, 7, 2)))(torch.zeros(5, 6, 7, 2)).shape
        torch.Size([5, 336])
    """

    def __init__(self, spec: TensorSpec, reach: int = 3, channels: Sequence[int] = (32, 8)) -> None:
        super().__init__()
        if len(spec.shape) != 3:
            raise UsageError(
                f"Board needs an observation of [height, width, planes], not {list(spec.shape)}; "
                "choose another encoder"
            )
        check_range("reach", reach, 0, 100)
        for width in channels:
            check_range("each hidden size", width, 1)
        # One more plane is all ones, and shows where the board ends.
        self.around = nn.Conv2d(spec.shape[-1] + 1, channels[0], 2 * reach + 1, padding=reach)
        self.cells = nn.ModuleList(nn.Linear(*sizes) for sizes in itertools.pairwise(channels))

    def forward(self, boards: Tensor) -> Tensor:
        planes = F.pad(boards.float(), (0, 1), value=1).permute(0, 3, 1, 2)
        features = self.around(planes).permute(0, 2, 3, 1)
        for layer in self.cells:
            features = layer(features.relu())
        return features.flatten(1)
