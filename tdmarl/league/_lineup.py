"""A team's policy, with others playing some of its slots."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase

from tdmarl import keys
from tdmarl.comm_models import Actor, SuperAgent
from tdmarl.errors import UsageError
from tdmarl.league._sides import agents_named, slots_of

_MEMORY = "substitute_memory"


def chosen_where(mask: Tensor, values: Any, otherwise: Any) -> Any:
    """`torch.where` for tensors or TensorDicts. `mask` covers the leading dimensions."""
    if otherwise is None:
        return values
    if isinstance(values, TensorDictBase):
        return values.apply(lambda x, y: chosen_where(mask, x, y), otherwise)
    return values.where(mask.reshape(mask.shape + (1,) * (values.ndim - mask.ndim)), otherwise)


class Slots(nn.Module):
    """Masks by group, which move with their module. Their last dimension is the group's slots."""

    def __init__(self, masks: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._sizes = {group: mask.shape[-1] for group, mask in masks.items()}
        self.masks: Tensor
        self.register_buffer("masks", torch.cat(list(masks.values()), -1), persistent=False)

    def forward(self, index: Tensor | None = None) -> dict[str, Tensor]:
        masks = self.masks if index is None else self.masks[index]
        return dict(zip(self._sizes, masks.split(list(self._sizes.values()), -1), strict=True))


class Substitute(nn.Module):
    """A policy that plays some slots of a `Lineup`.

    Args:
        env: a tdmarl env. Only its groups and device are used.
        names: the groups and agents that it plays.
        policy: writes the actions of their whole groups into a row. It has a memory of its own.

    Examples:
        >>> from tdmarl import make_env
        >>> from tdmarl.league import RandomPolicy
        >>> env = make_env("tdmarl/goal_swap")
        >>> Substitute(env, ["agent_2"], RandomPolicy(env, "agents")).slots(env.reset())
        {'agents': tensor([[False, False,  True]])}
    """

    def __init__(self, env: EnvBase, names: Collection[str], policy: nn.Module) -> None:
        super().__init__()
        self.policy, self.agents = policy.requires_grad_(False), agents_named(env.group_map, names)
        self._slots = Slots({g: x for g, x in slots_of(env, names).items() if x.any()})

    def slots(self, row: TensorDictBase) -> dict[str, Tensor]:
        """`[*B, N]` for each group in which it plays."""
        return {g: mask.expand(row.get(g).shape) for g, mask in self._slots().items()}

    def forward(self, row: TensorDictBase) -> TensorDictBase:
        return self.policy(row)


class Lineup(SuperAgent):
    """A `SuperAgent` that doesn't train on all slots. It marks the others as `(group, "fixed")`.

    A collector clears their `mask`, so they are in no loss and no budget. A substitute's agents
    and the rest don't hear each other.

    Args:
        env: a tdmarl env. Only its groups and device are used.
        actors: those of the groups that substitutes don't play whole.
        substitutes: `Substitute`s, or an `OpponentPool`. Of two for a slot, the later one plays.
        fixed: the groups whose actors play, and talk, but don't learn.
        opponents: mark only these groups and agents, for an evaluation that sets them against the
            rest, whoever plays those.

    Attributes:
        fixed_groups: those in which no slot learns.

    Examples:
        >>> from tdmarl import make_env
        >>> from tdmarl.collectors import Collector
        >>> from tdmarl.league import RandomPolicy
        >>> env = make_env("tdmarl/goal_swap")
        >>> third = Substitute(env, ["agent_2"], RandomPolicy(env, "agents"))
        >>> policy = Lineup(env, [Actor(env, "agents")], [third])
        >>> next(iter(Collector(env, policy, frames_per_batch=1)))["agents", "mask"].tolist()
        [[[True, True, False]]]
    """

    def __init__(
        self,
        env: EnvBase,
        actors: Iterable[Actor],
        substitutes: Iterable[Any] = (),
        fixed: Collection[str] = (),
        *,
        opponents: Collection[str] | None = None,
    ) -> None:
        super().__init__(actors)
        self.substitutes: Any = nn.ModuleList(listed := list(substitutes))
        self.fixed_actors = list(fixed)
        taken = {agent for each in listed for agent in each.agents}
        whole = [group for group, agents in env.group_map.items() if taken.issuperset(agents)]
        self.fixed_groups = [group for group in env.group_map if group in (*whole, *fixed)]
        for group in env.group_map:
            if group not in (*self.actors, *whole):
                raise UsageError(f"nobody plays group {group!r}; add its actor, or a substitute")
            if (group, keys.MASK) not in env.observation_spec.keys(True):
                raise UsageError(f"group {group!r} has no mask; append DeriveMasks to the env")
        self._marks_substitutes = opponents is None
        self._marked = Slots(slots_of(env, fixed if opponents is None else opponents))
        self._heard = {group for actor in self.actors.values() for group in actor.senders}

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        taken = [each.slots(tensordict) for each in self.substitutes]
        for group, marked in self._marked().items():
            agents = tensordict.get(group)
            replaced = marked.new_zeros(agents.shape)
            for slots in taken:
                replaced = replaced | slots.get(group, False)
            agents.set(keys.FIXED, marked | (replaced & self._marks_substitutes))
            if group in self._heard:
                agents.set(keys.SILENT, replaced)
        super().forward(tensordict)
        for number, slots in enumerate(taken):
            played = self.substitutes[number](_view(tensordict, slots, str(number)))
            for group, mask in slots.items():
                agents, theirs = tensordict.get(group), played.get(group)
                own = agents.get(keys.ACTION, None)
                agents.set(keys.ACTION, chosen_where(mask, theirs.get(keys.ACTION), own))
                if keys.NEXT_MEMORY in theirs:
                    agents.set((_MEMORY, str(number)), theirs.get(keys.NEXT_MEMORY))
        return tensordict


def _view(row: TensorDictBase, slots: Mapping[str, Tensor], name: str) -> TensorDictBase:
    """The row with a substitute's own memory, in which only its agents speak."""
    view = row.copy()
    for group, mask in slots.items():
        agents = view.get(group).exclude(keys.MEMORY, keys.NEXT_MEMORY).set(keys.SILENT, ~mask)
        if (memory := agents.get((_MEMORY, name), None)) is not None:
            agents.set(keys.NEXT_MEMORY, memory.copy())
        view.set(group, agents)
    return view
