"""Measuring what a team sends, and what that does to its listeners."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdmarl import keys
from tdmarl.comm_models import Actor, Pass, traffic_metrics, traffic_sums, with_senders
from tdmarl.masks import acting, blank


class MessageWatch:
    """Follows an evaluation's batches of one step.

    Args:
        listeners: the actors for which it also measures `GROUP/action_change`.
    """

    def __init__(self, listeners: Sequence[Actor]) -> None:
        self._listeners = [actor for actor in listeners if actor.links]
        self._traffic: dict[str, Tensor] = {}
        self._changes: dict[str, Tensor] = {}

    @torch.no_grad()
    def __call__(self, batch: TensorDictBase) -> None:
        for group, sums in traffic_sums(batch).items():
            self._traffic[group] = self._traffic.get(group, 0) + sums
        if not self._listeners:
            return
        hearing = _greedy_actions(self._listeners, rows := batch[:, 0].exclude(keys.NEXT))
        with _muted(self._listeners):
            deaf = _greedy_actions(self._listeners, rows)
        for group, action in hearing.items():
            change, acts = _difference(action, deaf[group]), acting(rows.get(group))
            sums = torch.stack([blank(x, acts).sum() for x in (change, torch.ones_like(change))])
            self._changes[group] = self._changes.get(group, 0) + sums.double()

    def metrics(self) -> dict[str, float]:
        changes = {group: sums.tolist() for group, sums in self._changes.items()}
        traffic = traffic_metrics({group: sums.tolist() for group, sums in self._traffic.items()})
        return traffic | {f"{g}/action_change": x / n for g, (x, n) in changes.items() if n}


def _greedy_actions(actors: Sequence[Actor], rows: TensorDictBase) -> dict[str, TensorDictBase]:
    """From the memory and the draws that the rows have stored."""
    team, actions = Pass(actors, rows, writes=False), {}
    for actor, outputs in zip(actors, team.outputs().values(), strict=True):
        actor.choose(outputs, agents := team.agents(actor.group).copy(), explore=False)
        actions[actor.group] = agents.select(keys.ACTION)
    return actions


@contextlib.contextmanager
def _muted(actors: Sequence[Actor]) -> Iterator[None]:
    before = {link: link.messages for actor in with_senders(actors) for link in actor.links}
    for link in before:
        link.messages = "mute"
    try:
        yield
    finally:
        for link, messages in before.items():
            link.messages = messages


def _difference(first: TensorDictBase, second: TensorDictBase) -> Tensor:
    """`[envs, slots]`: the mean over an action's entries. A choice differs by 0 or 1."""
    parts = []
    for key, x in first.items(True, True):
        apart = (x - second.get(key)).abs() if x.is_floating_point() else x != second.get(key)
        parts.append(apart.reshape(*first.shape, -1).float())
    return torch.cat(parts, -1).mean(-1)
