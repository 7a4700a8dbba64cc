"""Groups that must step together, because one's loss trains another's parameters."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.distributions import Distribution

from tdmarl import _ranks as ranks
from tdmarl._compile import Program, Speed
from tdmarl._optimization.padding import longer
from tdmarl._optimization.rewards import RewardStatistics
from tdmarl._optimization.step import Optimization, Results, Rewrite, parameters_of
from tdmarl._utils import to_device
from tdmarl.comm_models import distributions
from tdmarl.data import AgentCounts, Minibatch
from tdmarl.errors import UsageError
from tdmarl.losses import MAPPOLoss

Metrics = dict[str, dict[str, Tensor]]  # by group and name

TIED = "are tied by shared parameters or a differentiable link, so they update together"


class StepHooks:
    """What goes round the optimiser steps. A stepper runs its Trainer's hooks here."""

    def need_each_step(self) -> bool:
        """If not, many steps may be made at once, without `before_step`."""
        return False

    def before_step(self, minibatch: TensorDictBase) -> TensorDictBase:
        return minibatch

    def after_steps(self, losses: Tensor, minibatch: TensorDictBase | None) -> None:
        """Gets the loss and the minibatch of one step, or the losses of many."""


class Step(NamedTuple):
    minibatch: TensorDictBase
    metrics: Metrics


class TiedGroups:
    """Their algorithms share minibatches and a backward pass, and keep their own optimisers.

    Iterating gives the algorithms. Most groups are tied to no other.

    Attributes:
        groups: their names.
        first: the algorithm whose `update` trains them all.
        optimization: makes the steps.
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
        self.optimization = Optimization(algorithms, roots, speed)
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
        memo = self.optimization.memo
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

    def step(self, minibatch: TensorDictBase, agents: AgentCounts | None) -> Program[Step]:
        """One step, with the hooks round it."""
        counts = (agents or AgentCounts.of(minibatch, self.groups)).over_ranks()
        if not (active := [group for group in self.groups if counts.acting[group]]):
            return Step(minibatch, {})
        # A group that isn't there takes no step: momentum alone would move its weights.
        reached = {g for own in active for g in self._shares[own]}
        reached |= {g for own in active for g in self._hears[own] if counts.present[g]}
        moved = [group for group in self.groups if group in reached]
        minibatch = self.hooks.before_step(minibatch)
        results = yield from self.optimization.step(minibatch, active, moved)
        self.count(counts, moved)
        metrics = self._report(results, moved)
        self.hooks.after_steps(results.loss, minibatch)
        return Step(minibatch, metrics)

    def count(self, agents: AgentCounts, moved: Sequence[str]) -> None:
        """Add a step to the algorithms' counters."""
        for each in self:
            each.trained_steps += agents.acting[each.group]
            each.updates += each.group in moved

    def _report(self, results: Results, moved: Sequence[str]) -> Metrics:
        for each in self:
            if each.group in moved:
                each.log(results.logged[each.group])
        return {group: results.logged[group].by_name() for group in moved}

    @property
    def can_repeat(self) -> bool:
        """Whether many steps can be made at once. All groups must act in each of them."""
        return self.optimization.can_repeat and not self.hooks.need_each_step()

    def repeat(
        self,
        data: Any,
        by_step: Mapping[str, Any],
        count: int,
        refresh: Rewrite | None = None,
    ) -> Program[tuple[Metrics, dict[str, Tensor]]]:
        """Steps that the caller has counted. Returns their metrics, and TD errors by group."""
        results = yield from self.optimization.repeat(data, by_step, count, refresh)
        metrics = self._report(results, self.groups)
        self.hooks.after_steps(results.loss, None)
        return metrics, results.errors

    def repeat_on(
        self, items: TensorDictBase, minibatches: Sequence[Minibatch], *, varies: bool
    ) -> Program[Metrics | None]:
        """A step on each minibatch of `items`, all at once; or `None` if that can't be done."""
        sizes, all_act = self.optimization, all(all(x.agents.acting.values()) for x in minibatches)
        if not (minibatches and all_act and self.can_repeat):
            return None
        if not sizes.is_last:
            sizes.items.fit(len(items), varies=varies)
        lengths = np.array([len(each.places) for each in minibatches])
        is_odd = sizes.is_last and len(items) != sizes.items.size and not varies
        if is_odd or len(items) > sizes.items.size or lengths.max() > sizes.rows.size:
            return None
        index = np.stack([np.resize(each.places, sizes.rows.size) for each in minibatches])
        by_step = {"index": to_device(index, items.device)}
        real = (
            np.arange(sizes.rows.size) < (lengths * [x.env_steps > 0 for x in minibatches])[:, None]
        )
        if varies or not real.all():
            by_step["real"] = to_device(real, items.device)
        for each in minibatches:
            self.count(each.agents, self.groups)
        return (yield from self.repeat(longer(items, sizes.items.size), by_step, len(index)))[0]

    @functools.cached_property
    def _normalizers(self) -> list[Any]:
        modules = nn.ModuleList(each.networks for each in self).modules()
        return [module for module in modules if hasattr(module, "update_normalization")]

    @functools.cached_property
    def _traced(self) -> dict[nn.Module, RewardStatistics]:
        """Ranks must all trace at the same time, but their batches may differ in shape."""
        modules = self._normalizers if self.optimization.speed.compile and ranks.size() == 1 else []
        return {x: RewardStatistics(x) for x in modules if RewardStatistics.can_follow(x)}

    def update_normalization(self, batch: TensorDictBase) -> None:
        self.has_normalized = True
        for module in self._normalizers:
            if any(p.requires_grad for p in module.parameters()):  # no target network
                self._traced.get(module, module).update_normalization(batch)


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
