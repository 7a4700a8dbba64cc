"""Making several updates from a replay at once."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tdmarl import keys
from tdmarl._compile import Program
from tdmarl._optimization.groups import TiedGroups
from tdmarl._optimization.step import Rewrite
from tdmarl._utils import to_device
from tdmarl.data import Draw, Replay, take

_ROUND, _ROUND_BYTES = 16, 2**26  # the most minibatches, and bytes of rows, that are drawn at once


def replay_round(
    tied: TiedGroups, draw: Callable[[], Draw], burn_in: Rewrite, *, varies: bool
) -> Program[Draw | None]:
    """Draw the minibatches of the updates that off-policy groups are owed, and make those.

    A minibatch in which one of the groups has no agent ends the round, and is returned.

    Args:
        tied: the groups.
        draw: chooses the rows of a minibatch.
        burn_in: refreshes the memory in a minibatch, and drops the rows that did that.
        varies: minibatches differ in their number of windows.
    """
    first, draws, odd = tied.first, list[Draw](), None
    most = min(_ROUND, 1 + _ROUND_BYTES // (first.minibatch * first.replay.row_bytes))
    while odd is None and len(draws) < most and first.is_update_owed():
        agents = (drawn := draw()).agents.over_ranks()
        if all(agents.acting[group] for group in tied.groups):
            draws.append(drawn)
            tied.count(agents, tied.groups)
        else:
            odd = drawn
    if draws:
        yield from _train_on(tied, first.replay, draws, burn_in, varies)
    return odd


def _train_on(
    tied: TiedGroups, replay: Replay, draws: list[Draw], burn_in: Rewrite, varies: bool
) -> Program[None]:
    count, size = len(draws), tied.optimization.rows.size
    windows = replay.gather(Draw.stacked(draws, size))
    by_step: dict[str, Any] = {"rows": windows}
    real = np.arange(size) < np.array([len(each.places) for each in draws])[:, None]
    if varies or not real.all():
        by_step["real"] = to_device(real, windows.device)
    for each in tied:
        numbers = range(each.updates - count + 1, each.updates + 1)
        shares = np.array([each.target_share(number) for number in numbers], np.float32)
        by_step[f"target share of {each.group}"] = to_device(shares, windows.device)
        each.loss_module.count_updates(count)
    _, errors = yield from tied.repeat({}, by_step, count, burn_in)
    if replay.alpha:
        # Each entry costs a GPU a launch. The action keeps the shape of a group without masks.
        own = ((g, key) for g in tied.groups for key in (keys.MASK, keys.ALIVE, keys.ACTION))
        trained = windows.select(keys.WEIGHT, keys.REPLAY_INDEX, *own, strict=False)
        trained = trained[..., tied.first.burn_in if tied.sequence_length else 0 :]
        trained = trained.update({(group, keys.TD_ERROR): x for group, x in errors.items()})
        trained = trained.flatten(0, 1)
        if not real.all():
            trained = take(trained, to_device(np.flatnonzero(real), windows.device))
        replay.update_priority(trained, tied.groups)
