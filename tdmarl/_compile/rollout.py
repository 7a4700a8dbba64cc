"""What an env of tensor code hands to the engine."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Protocol

import numpy as np
from torch import Tensor

from tdmarl._compile.parts import Parts

Row = dict[tuple[str, ...], Tensor]  # by full key


class Rollout(Protocol):
    """The coming steps of an env of tensor code, as plain functions of tensors.

    The collector traces `step` and `reset` together with the policy and the transforms. Both leave
    the env as it is. They may write in place to the tensors of the state.

    Attributes:
        steps: how many steps can be made like this. It may be fewer than were asked for.
        key: equal for rollouts whose functions run the same operators.
        state: all tensors that the steps carry along.
        data: tensors that they only read, such as start states.
        report: the entries of the last state that `finish` needs on the host.
    """

    steps: int
    key: Hashable
    state: Row
    data: Row
    report: Sequence[tuple[str, ...]]

    def parts(self) -> Parts:
        """The objects whose attributes the two functions use."""

    def step(self, state: Row, row: Row) -> tuple[Row, Row]:
        """The next state, and the entries that follow `row`, which has the actions."""

    def reset(self, state: Row, data: Row, following: Row) -> tuple[Row, Row]:
        """The state and the next row, with new episodes where `following` is done."""

    def finish(self, state: Row | None, report: Mapping[tuple[str, ...], np.ndarray]) -> None:
        """Put the last state into the env. `None` means that the steps weren't made."""
