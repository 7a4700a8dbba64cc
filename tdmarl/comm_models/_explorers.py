"""Actors for off-policy learning that explore by added noise."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from tdmarl import keys
from tdmarl.comm_models._actor import Actor
from tdmarl.errors import UsageError


class _Explorer(Actor):
    exploration: Tensor
    is_stochastic = False

    def __init__(self, env: EnvBase, group: str, exploration: float, **options: Any) -> None:
        options.setdefault("activation", "relu")
        if "initial_std" in options:
            raise UsageError("initial_std needs a stochastic policy; give exploration instead")
        super().__init__(env, group, **options)
        if self.voice is not None:
            raise UsageError("message_action needs a stochastic policy; use Actor")
        self.register_buffer("exploration", torch.tensor(float(exploration), device=env.device))
        self.out_keys = [(group, keys.ACTION)]

    def stop_exploring(self) -> None:
        self.exploration.zero_()


class QActor(_Explorer):
    """An `Actor` whose outputs are action values. It takes the best legal action.

    A MultiDiscrete or Dict action has values for each of its choices, and is worth their mean.

    Args:
        env: a tdmarl env. Only its specs and device are used.
        group: the group's name.
        dueling: learn each agent's state value apart from its actions' advantages.
        exploration: the probability of a random legal action, while TorchRL's exploration type
            allows it. It is kept as a buffer of that name, for schedules to fill.
        layer_norm, **options: as for `Actor`; the activation is relu by default.
    """

    def __init__(
        self,
        env: EnvBase,
        group: str,
        *,
        dueling: bool = True,
        exploration: float = 0.1,
        layer_norm: bool = True,
        **options: Any,
    ) -> None:
        self.dueling = dueling
        super().__init__(env, group, exploration, layer_norm=layer_norm, **options)

    def _output_width(self) -> int:
        if self.parts.floats:
            raise UsageError(
                f"Q-learning needs discrete actions, and those of group {self.group!r} are "
                "continuous; use masac or maddpg, or for VMAS set continuous_actions to false"
            )
        return self.parts.options + self.dueling

    def values(self, outputs: Tensor) -> Tensor:
        """`[*B, N, A]`: for the options of all choices, side by side."""
        if not self.dueling:
            return outputs.float()
        return self.parts.centred(outputs[..., :-1].float()) + outputs[..., -1:].float()

    def choose(self, outputs: Tensor, agents: TensorDictBase, explore: bool) -> None:
        scores = self.values(outputs).detach()
        if explore:
            at_random = torch.rand_like(scores[..., :1]) < self.exploration
            scores = torch.rand_like(scores).where(at_random, scores)
        agents.set(keys.ACTION, self.parts.best(scores, agents))


class DeterministicActor(_Explorer):
    """An `Actor` whose outputs are continuous actions, for `DDPGLoss`.

    Args:
        env: a tdmarl env. Only its specs and device are used.
        group: the group's name.
        exploration: the standard deviation of the noise that is added while TorchRL's exploration
            type allows it, in halves of the action's range. It is kept as a buffer of that name.
        **options: as for `Actor`; the activation is relu by default.
    """

    def __init__(
        self, env: EnvBase, group: str, *, exploration: float = 0.1, **options: Any
    ) -> None:
        super().__init__(env, group, exploration, **options)

    def _output_width(self) -> int:
        if self.parts.options:
            raise UsageError(
                f"DDPG needs continuous actions, and those of group {self.group!r} are discrete; "
                "use masac, iql, vdn or qmix"
            )
        return self.parts.floats

    def action(
        self, outputs: Tensor, agents: TensorDictBase, std: Any = None, clip: float = torch.inf
    ) -> Any:
        """With noise of `std`, clipped to `clip`, both in halves of the range."""
        return self.parts.from_floats(outputs, agents, std, clip)

    def choose(self, outputs: Tensor, agents: TensorDictBase, explore: bool) -> None:
        agents.set(keys.ACTION, self.action(outputs, agents, self.exploration if explore else None))
