"""Groups that must update together, because one's loss trains another's parameters."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor, nn

from tdmarl.errors import UsageError
from tdmarl.trainers._learner import BaseLearner

TIED = "are tied by shared parameters or a differentiable link, so they update together"


class Cohort:
    """Tied learners. They share minibatches and a backward pass, and keep their own optimisers.

    Attributes:
        sequence_length: `None` without memory.
    """

    def __init__(
        self,
        learners: Mapping[str, Any],
        shares: Mapping[str, set[str]],
        hears: Mapping[str, set[str]],
    ) -> None:
        self.learners, self._shares, self._hears = learners, shares, hears
        self.first = next(iter(learners.values()))
        modules = [m for each in learners.values() for m in _reach(each.loss)]
        recurrent = any(getattr(m, "recurrent", False) for root in modules for m in root.modules())
        self.sequence_length = self.agreed("sequence_length") if recurrent else None

    def agreed(self, option: str) -> Any:
        values = {group: getattr(each, option) for group, each in self.learners.items()}
        if len(set(values.values())) > 1:
            raise UsageError(
                f"groups {list(values)} {TIED}, but their {option} differs ({values}); give them "
                "the same, or detach the link"
            )
        return getattr(self.first, option)

    def step(
        self,
        figures: Mapping[str, Mapping[str, Tensor]],
        acting: Mapping[str, int],
        present: Mapping[str, int],
    ) -> None:
        """Step the optimisers on the gradients of the groups that act in a minibatch."""
        active = [group for group in self.learners if acting[group]]
        # A group that isn't there takes no step: momentum alone would move its weights.
        moved = {g for own in active for g in self._shares[own]}
        moved |= {g for own in active for g in self._hears[own] if present[g]}
        for group, learner in self.learners.items():
            learner.trained_steps += acting[group]
            if group in moved:
                learner._note(figures[group])
                learner._apply_gradients()

    def update_normalization(self, batch: TensorDictBase) -> None:
        for module in nn.ModuleList(each.loss for each in self.learners.values()).modules():
            update = getattr(module, "update_normalization", None)
            if update and any(p.requires_grad for p in module.parameters()):  # no target network
                update(batch)


def _reach(loss: nn.Module) -> list[Any]:
    """The loss, and the actors that its gradients reach over links."""
    found: list[Any] = [loss]
    for module in found:
        actor = getattr(module, "actor_network", module)
        senders = (actor.senders[group] for group in sorted(getattr(actor, "tied_to", ())))
        found += [sender for sender in senders if sender not in found]
    return found


def cohorts(learners: Sequence[BaseLearner]) -> list[Cohort]:
    by_group = {learner.loss.group: learner for learner in learners}
    if len(by_group) != len(learners) or not learners:
        raise UsageError("give the stepper exactly one learner for each group that learns")
    owner = {id(p): group for group, each in by_group.items() for p in each._parameters}
    if len(owner) < sum(len(each._parameters) for each in learners):
        raise UsageError("a parameter is in two groups' optimisers; leave it in one of them")

    def owners(module: Any) -> set[str]:
        trained = [id(p) for p in module.parameters() if p.requires_grad]
        if not all(p in owner for p in trained):
            raise UsageError(
                f"a parameter of group {module.group!r} is in no optimiser; build the optimiser "
                "after all links, or freeze the parameter with requires_grad_(False)"
            )
        return {owner[p] for p in trained}

    shares = {group: {group} | owners(each.loss) for group, each in by_group.items()}
    hears = {g: set().union(*map(owners, _reach(each.loss)[1:])) for g, each in by_group.items()}
    sets: list[set[str]] = []
    for group in by_group:
        tied = shares[group] | hears[group]
        sets = [s for s in sets if not s & tied] + [tied.union(*(s for s in sets if s & tied))]
    return [Cohort({g: by_group[g] for g in by_group if g in s}, shares, hears) for s in sets]
