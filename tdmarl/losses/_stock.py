"""Stock TorchRL networks, behind the few methods that the off-policy losses call on tdmarl's."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.distributions import Distribution
from torchrl.data import Composite
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules.models.multiagent import Mixer

from tdmarl import keys
from tdmarl.comm_models import Actor, best_option, outputs, with_memory
from tdmarl.errors import UsageError
from tdmarl.losses._entries import inputs_for, read
from tdmarl.masks import acting, blank

_CHOSEN = "chosen_action_value"


def group_of(actor: nn.Module, given: str | None) -> str:
    written = (key[0] for key in getattr(actor, "out_keys", ()) if isinstance(key, tuple))
    group = getattr(actor, "group", None) or given or next(written, None)
    if group is None or not hasattr(actor, "in_keys"):
        raise UsageError(
            "the loss can't tell the actor's group; give a TensorDictModule that writes to the "
            "group, as in ('agents', 'action')"
        )
    if given not in (None, group):
        raise UsageError(f"the actor is for group {group!r}; give {given!r} its own")
    return group


class _Head:
    """A stock distribution's samples are actions already."""

    def action(self, sample: Tensor) -> Tensor:
        return sample


class _Parts:
    """As `ActionParts`, for one choice or for floats, whose range isn't known."""

    def value(self, scores: Tensor, action: Tensor, mask: Tensor | None = None) -> Tensor:
        """Stock envs may have one-hot actions."""
        if action.is_floating_point():
            return scores.squeeze(-1)
        index = blank(action.long(), mask)
        index = index.argmax(-1) if index.ndim == scores.ndim else index
        return scores.gather(-1, index.unsqueeze(-1)).squeeze(-1)

    def expected(self, scores: Tensor, dist: Any) -> Tensor:
        return (dist.logits.exp() * scores if hasattr(dist, "logits") else scores).sum(-1)

    def best(self, scores: Tensor, agents: TensorDictBase) -> Tensor:
        return best_option(scores, agents.get(keys.ACTION_MASK, None))


class StockActor:
    """A `TensorDictModule` as an `Actor`. Its "outputs" are the rows that it is to read."""

    head, parts = _Head(), _Parts()

    def __init__(self, module: Any, group: str, names: Any) -> None:
        self.module, self.group, self._names = module, group, names

    def values(self, rows: TensorDictBase) -> Tensor:
        return read(self.module(rows), self._names.action_value)

    def distribution(self, rows: TensorDictBase, agents: TensorDictBase) -> Distribution:
        return self.module.get_dist(rows)

    def action(
        self, rows: TensorDictBase, agents: TensorDictBase, std: Any = None, clip: Any = torch.inf
    ) -> Tensor:
        """Noise is in the action's own units. A module with a spec keeps the action within it."""
        key = self._names.action if self._names.action in self.module.out_keys else None
        action = read(self.module(rows), key or (self.group, keys.ACTION))
        if std is None:
            return action
        action = action + (std * torch.randn_like(action)).clamp(-clip, clip)
        spec = getattr(self.module, "spec", None)
        spec = (
            spec.get(key or (self.group, keys.ACTION), None)
            if isinstance(spec, Composite)
            else spec
        )
        return action if spec is None else action.clamp(spec.space.low, spec.space.high)

    def choose(self, rows: TensorDictBase, agents: TensorDictBase, explore: bool) -> None:
        with set_exploration_type(
            ExplorationType.RANDOM if explore else ExplorationType.DETERMINISTIC
        ):
            agents.set(keys.ACTION, self.action(rows, agents).detach())


def as_actor(module: nn.Module, names: Any, group: str | None = None) -> Any:
    return (
        module if isinstance(module, Actor) else StockActor(module, group_of(module, group), names)
    )


def policy_outputs(
    actors: Sequence[Any], rows: TensorDictBase, following: TensorDictBase | None = None
) -> dict[str, Any]:
    """By group, the outputs on `rows`; or on `following`, the `next` of those windows."""
    found: dict[str, Any] = {}
    if own := [actor for actor in actors if isinstance(actor, Actor)]:
        found = outputs(own, rows if following is None else with_memory(own, rows, following))
    seen = rows if following is None else following
    return found | {a.group: inputs_for(seen, a.module) for a in actors if a not in own}


class StockCritic:
    """A `TensorDictModule` as a `QCritic`. Its "context" is the rows that it is to read."""

    recurrent = False

    def __init__(self, module: Any, group: str, names: Any) -> None:
        self.module, self.group, self._names = module, group, names
        read_keys = (key for key in module.in_keys if isinstance(key, tuple))
        self.groups_in_view = {key[0] for key in read_keys if key[-1] == keys.ACTION}

    def observe(self, rows: TensorDictBase) -> None:
        return None

    def context(self, rows: TensorDictBase, observed: None) -> TensorDictBase:
        return rows

    def __call__(self, rows: TensorDictBase, action: Tensor) -> Tensor:
        names, rows = self._names, rows.copy()
        for key in (names.action, (self.group, keys.ACTION)):
            rows.set(key, blank(action, acting(rows.get(self.group))))
        wanted = names.state_action_value if action.is_floating_point() else names.action_value
        return read(self.module(inputs_for(rows, self.module)), wanted)


def as_critic(module: nn.Module, group: str, names: Any) -> Any:
    is_stock = isinstance(module, TensorDictModuleBase)
    return StockCritic(module, group, names) if is_stock else module


def mixed(mixer: Any, group: str, values: Tensor, rows: TensorDictBase) -> Tensor:
    """`[*B, 1]` from `[*B, N]`, by a mixer of tdmarl's, a stock one, or one in a module."""
    if isinstance(mixer, Mixer):
        state = [read(rows, keys.STATE)] if mixer.needs_state else []
        return mixer(values.unsqueeze(-1), *state)
    if not isinstance(mixer, TensorDictModuleBase):
        return mixer(values, rows)
    rows = rows.copy().set((group, _CHOSEN), values.unsqueeze(-1))
    return read(mixer(inputs_for(rows, mixer)), mixer.out_keys[0])
