"""Updates in epochs over each batch."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from tensordict import TensorDictBase

from tdmarl._optimization import Program, stage, staged
from tdmarl.algorithms._algorithm import Algorithm
from tdmarl.algorithms._option import option
from tdmarl.data import Minibatch, MinibatchSampler, lean_rows


class OnPolicyAlgorithm(Algorithm):
    """The base of the algorithms that pass over each batch some times, and then drop it.

    A subclass writes `prepare` and a loss. The arguments are those of `Algorithm`.

    Attributes:
        dropped_steps: valid agent steps that epochs have skipped as their remainder.

    Examples:
        >>> from tdmarl.masks import acting, masked_mean
        >>> class Myopic(OnPolicyAlgorithm):
        ...     def prepare(self, batch):
        ...         batch[self.group, "advantage"] = batch["next", self.group, "reward"]
        ...     def loss(self, minibatch):
        ...         agents = minibatch[self.group]
        ...         log_prob = self.actor.get_dist(minibatch).log_prob(agents["action"])
        ...         gain = agents["advantage"].squeeze(-1) * log_prob
        ...         return {"loss_policy": -masked_mean(gain, acting(agents))}
        >>> Myopic.options()["epochs"].default
        8
    """

    epochs: int = option(8, "Passes over each batch. Off-policy, the same as replay_ratio.", 1)
    minibatch: int = option(
        512, "The size of an update, in batch.unit; in env steps if that is episodes.", 1
    )
    remainder: Literal["spread", "keep", "drop", "refuse"] = option(
        "spread", "What becomes of the steps that don't fill a minibatch."
    )

    shared_options = ("epochs", "minibatch", "unit", "remainder")
    counters = (*Algorithm.counters, "dropped_steps")
    dropped_steps = 0

    @staged
    def update(self, batch: TensorDictBase) -> Program[Mapping[str, Any]]:
        self.clear_metrics()
        for each in self.tied:
            yield from stage(each.prepare, batch)
        yield from stage(self.train_on, batch)
        self.update_normalization(batch)
        return self.metrics()

    def passes(self) -> int:
        """How often a batch is trained on, for the plan."""
        return self.epochs

    def prepare(self, batch: TensorDictBase) -> None:
        """Write what the loss needs, such as its targets, into an `[envs, time]` batch."""

    @staged
    def train_on(self, batch: TensorDictBase) -> Program[None]:
        """All epochs over a prepared batch."""
        sampler = self.sampler(batch)
        yield from stage(self.steps, sampler, self.minibatches(sampler, self.epochs))

    def sampler(self, batch: TensorDictBase) -> MinibatchSampler:
        if all(each.lean for each in self.tied):
            batch = lean_rows(batch, keep_masks=self.is_compiled)
        return MinibatchSampler(batch, self.tied.groups, self.tied.sequence_length)

    def minibatches(self, sampler: MinibatchSampler, epochs: int) -> Iterator[Minibatch]:
        """Those of some epochs. It counts the steps that they leave out."""
        agents = sampler.agents.over_ranks()
        for _ in range(epochs):
            minibatches = sampler.epoch(self.minibatch, self.unit, self.remainder)
            largest = max((len(each.places) for each in minibatches), default=0)
            self.expect_minibatches(largest, varies=self.unit == "agent_steps")
            for each in self.tied:
                used = sum(minibatch.agents.acting[each.group] for minibatch in minibatches)
                each.dropped_steps += agents.acting[each.group] - used
            yield from minibatches
