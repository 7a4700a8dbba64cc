"""Groups that must step together, because one's loss trains another's parameters."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.distributions import Distribution

from tdmarl import _ranks as ranks
from tdmarl._compile import Speed, lockstep
from tdmarl.algorithms._gradients import Gradients, Metrics, parameters_of
from tdmarl.comm_models import distributions
from tdmarl.data import AgentCounts, Minibatch
from tdmarl.errors import UsageError
from tdmarl.losses import MAPPOLoss

TIED = "are tied by shared parameters or a differentiable link, so they update together"


class StepHooks:
    """What goes round the optimiser steps. A stepper runs its Trainer's hooks here."""

    def around(self, minibatch: TensorDictBase, train: Callable[[Any], Tensor]) -> None:
        """Calls `train`, which gives the loss, on the minibatch."""
        train(minibatch)

    def need_each_step(self) -> bool:
        """If not, steps may be made without `around`."""
        return False

    def after_steps(self, losses: Tensor) -> None:
        """Gets the losses of steps that were."""


class Step(NamedTuple):
    minibatch: TensorDictBase
    metrics: Metrics


class TiedGroups:
    """Their algorithms share minibatches and a backward pass, and keep their own optimisers.

    Iterating gives the algorithms. Most groups are tied to no other.

    Attributes:
        groups: their names.
        first: the algorithm whose `update` trains them all.
        gradients: computes those of each step, eagerly or compiled.
        hooks: go round each step.
        has_normalized: `update_normalization` has been called since this was last cleared.
    """

    def __init__(
        self,
        algorithms: Sequence[Any],
        shares: Mapping[str, set[str]],
        hears: Mapping[str, set[str]],
        speed: Speed,
    ) -> None:
        self._algorithms, self._shares, self._hears = algorithms, shares, hears
        self.groups, self.first = [each.group for each in algorithms], algorithms[0]
        roots = [module for each in algorithms for module in _reach(each)]
        self._recurrent = any(getattr(m, "recurrent", False) for r in roots for m in r.modules())
        self.gradients = Gradients(algorithms, roots, speed)
        self.hooks = StepHooks()
        self.has_normalized = False
        ways = {(type(x).update, getattr(type(x), "train_on", None)) for x in algorithms}
        if len(ways) > 1:
            raise UsageError(
                f"groups {self.groups} {TIED}, but their algorithms update in different ways; give "
                "them the same algo, or detach the link"
            )
        for name in (*self.first.shared_options, *["sequence_length"] * self._recurrent):
            values = {each.group: getattr(each, name) for each in algorithms}
            if len(set(values.values())) > 1:
                raise UsageError(
                    f"groups {self.groups} {TIED}, but their {name} differs ({values}); give them "
                    "the same, or detach the link"
                )

    def __iter__(self) -> Iterator[Any]:
        return iter(self._algorithms)

    def __len__(self) -> int:
        return len(self._algorithms)

    @property
    def sequence_length(self) -> int | None:
        """`None` if none of their networks has memory."""
        return self.first.sequence_length if self._recurrent else None

    def distribution(self, group: str, minibatch: TensorDictBase) -> Distribution:
        """A group's `get_dist`. Within a step, one forward pass serves all of the groups."""
        memo = self.gradients.memo
        if memo.get("rows") is not minibatch:
            return self._algorithms[self.groups.index(group)].actor.get_dist(minibatch)
        if "distributions" not in memo:
            memo["distributions"] = distributions(
                [each.actor for each in memo["active"]], minibatch
            )
        return memo["distributions"][group]

    def shuffled(self, count: int) -> list[int]:
        """The numbers below `count`, in an order that follows the seed and that all ranks share."""
        return ranks.gathered(torch.randperm(count, device="cpu").tolist())[0]

    def step(self, minibatch: TensorDictBase, agents: AgentCounts | None) -> Step:
        counts = (agents or AgentCounts.of(minibatch, self.groups)).over_ranks()
        active = tuple(group for group in self.groups if counts.acting[group])
        # A group that isn't there takes no step: momentum alone would move its weights.
        moved = {g for own in active for g in self._shares[own]}
        moved |= {g for own in active for g in self._hears[own] if counts.present[g]}
        step, stepping = Step(minibatch, {}), tuple(g for g in self.groups if g in moved)

        def train(rows: TensorDictBase) -> Tensor:
            nonlocal step
            total, metrics = self.gradients(rows, active, stepping)
            step = Step(rows, {group: metrics[group] for group in stepping})
            for each in self:
                each.trained_steps += counts.acting[each.group]
                if each.group in moved:
                    each._log(metrics[each.group])
                    each.updates += 1
            return total

        if active:
            self.hooks.around(minibatch, train)
        return step

    def repeat(self, items: TensorDictBase, minibatches: Sequence[Minibatch]) -> Metrics | None:
        """In a lockstep, a step on each, all at once. `None` if they must be made one by one."""
        if not (lockstep() and minibatches) or self.hooks.need_each_step():
            return None
        acting = {group: [x.agents.acting[group] for x in minibatches] for group in self.groups}
        if not all(map(all, acting.values())):
            return None
        if (results := self.gradients.repeat(items, [x.indices for x in minibatches])) is None:
            return None
        for each in self:
            each.trained_steps += sum(acting[each.group])
            each.updates += len(minibatches)
            each._log(results[1][each.group])
        self.hooks.after_steps(results[0])
        return results[1]

    @functools.cached_property
    def _normalizers(self) -> list[Any]:
        modules = nn.ModuleList(each.networks for each in self).modules()
        return [module for module in modules if hasattr(module, "update_normalization")]

    def update_normalization(self, batch: TensorDictBase) -> None:
        self.has_normalized = True
        for module in self._normalizers:
            if any(p.requires_grad for p in module.parameters()):  # no target network
                module.update_normalization(batch)


def _reach(algorithm: Any) -> list[nn.Module]:
    """An algorithm's networks, and the actors that its gradients reach over links."""
    actors = list(
        dict.fromkeys([algorithm.actor, *getattr(algorithm.actor, "listeners", {}).values()])
    )
    for actor in actors:
        senders = (actor.senders[group] for group in sorted(getattr(actor, "tied_to", ())))
        actors += [sender for sender in senders if sender not in actors]
    return [algorithm.networks, *actors[1:]]


def _check_listeners(algorithm: Any) -> None:
    for listener in getattr(algorithm.actor, "listeners", {}).values():
        is_ready = isinstance(algorithm.loss_module, MAPPOLoss)
        if not algorithm.actor.is_frozen and (hasattr(listener, "exploration") or not is_ready):
            raise UsageError(
                f"group {listener.group!r} hears {algorithm.group!r} with the credit sender, which "
                "needs the sender's advantages and the listener's probabilities; train both with "
                "mappo or its kin, or use the credit listener"
            )


def tie(algorithms: Sequence[Any], speed: Speed | None = None) -> list[TiedGroups]:
    """Finds which of them are tied, and sets each one's `tied`."""
    by_group = {each.group: each for each in algorithms}
    if len(by_group) != len(algorithms) or not algorithms:
        raise UsageError("give the stepper exactly one learner for each group that learns")
    for each in algorithms:
        _check_listeners(each)
    owner = {id(p): each.group for each in algorithms for p in parameters_of(each)}
    if len(owner) < sum(len(parameters_of(each)) for each in algorithms):
        raise UsageError("a parameter is in two groups' optimisers; leave it in one of them")

    def owners(module: Any, group: str) -> set[str]:
        trained = [id(p) for p in module.parameters() if p.requires_grad]
        if not all(p in owner for p in trained):
            raise UsageError(
                f"a parameter of group {group!r} is in no optimiser; build the optimiser "
                "after all links, or freeze the parameter with requires_grad_(False)"
            )
        return {owner[p] for p in trained}

    shares = {g: {g} | owners(each.networks, g) for g, each in by_group.items()}
    hears = {
        group: set[str]().union(*(owners(actor, actor.group) for actor in _reach(each)[1:]))  # type: ignore[arg-type]
        for group, each in by_group.items()
    }
    in_turn = {each.group for each in algorithms if each.sequential}
    sets: list[set[str]] = []
    for group in by_group:
        own = shares[group] | hears[group] | (in_turn if group in in_turn else set())
        sets = [s for s in sets if not s & own] + [own.union(*(s for s in sets if s & own))]
    found = [
        TiedGroups(
            [each for each in algorithms if each.group in s], shares, hears, speed or Speed()
        )
        for s in sets
    ]
    for tied in found:
        for each in tied:
            each.tied = tied
    return found
