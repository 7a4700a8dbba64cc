"""The gradient of one minibatch whose rows are spread over ranks."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdmarl import _ranks as ranks
from tdmarl import keys

_Function = Callable[[TensorDictBase, tuple[str, ...]], Mapping[Any, Tensor]]


class Averaging:
    """Each rank's loss divides by the mean count of all, so the mean gradient is the true one.

    An eager loss asks for each such statistic as it comes to it. A graph can't wait for other
    ranks, so a small one gives the statistics first, and the large one reads their sums.

    Args:
        terms: runs the losses.
        gradients: runs them, and gives their terms and gradients.
        compiled: compiles a function, if the run does.
    """

    def __init__(
        self,
        terms: Callable[..., Any],
        gradients: _Function,
        compiled: Callable[[Any, str], Any] | None,
    ) -> None:
        self._terms, self._gradients = terms, gradients
        self._sums: Any = None
        self._graphs = compiled and (
            compiled(self._statistics, "the update's counts"),
            compiled(self._with_sums, "the update"),
        )

    def __call__(
        self, rows: TensorDictBase, groups: tuple[str, ...], *, is_usual: bool, fits: bool
    ) -> dict[Any, Tensor]:
        """`is_usual`: all groups act, on some rank. `fits`: this rank's rows fit its graphs."""
        if self._graphs is None or not is_usual:
            with ranks.pooling(ranks.summed):
                return _averaged(self._gradients(rows, groups))
        first, second = self._graphs if fits else (self._statistics, self._with_sums)
        sums = ranks.summed(first(rows, groups)["statistics"])
        self._sums = sums if self._sums is None else self._sums.copy_(sums)
        return _averaged(second(rows, groups))

    def _statistics(self, rows: TensorDictBase, groups: tuple[str, ...]) -> dict[str, Tensor]:
        found = [torch.zeros(1, dtype=torch.float64, device=rows.device)]

        def note(statistic: Tensor) -> Tensor:
            found.append(statistic.flatten())
            return statistic

        with ranks.pooling(note):
            self._terms(rows.copy(), groups)
        return {"statistics": torch.cat(found)}

    def _with_sums(self, rows: TensorDictBase, groups: tuple[str, ...]) -> Mapping[Any, Tensor]:
        end = 1

        def read(statistic: Tensor) -> Tensor:
            nonlocal end
            end += statistic.numel()
            return self._sums[end - statistic.numel() : end].view_as(statistic)

        with ranks.pooling(read):
            return self._gradients(rows, groups)


def _averaged(results: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
    shared = {key: x for key, x in results.items() if key[1] != keys.TD_ERROR}
    means = ranks.summed(torch.cat([x.float().flatten() for x in shared.values()])) / ranks.size()
    parts = zip(shared.items(), means.split([x.numel() for x in shared.values()]), strict=True)
    return {**results, **{key: mean.view(x.shape).to(x.dtype) for (key, x), mean in parts}}
