"""What central critics and mixers see."""

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase

from tdmarl import keys
from tdmarl._utils import reading_of
from tdmarl.comm_models._features import (
    Encoder,
    Features,
    group_names,
    group_spec,
    observation_features,
)
from tdmarl.errors import UsageError, check_choice
from tdmarl.masks import present

POOLS = ("pool", "attention")


class Overview(nn.Module):
    """The features of the global state, or of each group's observations.

    Attributes:
        inputs: the choice, with `"auto"` resolved.
        slots: of each group in view.
        widths: of each of `parts`.
        width: of `row`.
    """

    def __init__(
        self, env: EnvBase, group: str, inputs: str, normalize: bool, encoder: Encoder
    ) -> None:
        super().__init__()
        check_choice("critic input", inputs, ("auto", "state", "team", *POOLS, "local"))
        check_choice("group", group, group_names(env))
        has_state = keys.STATE in env.observation_spec.keys()  # noqa: SIM118
        if inputs == "state" and not has_state:
            raise UsageError("the env has no global state; use the critic input 'team'")
        self.inputs = ("state" if has_state else "team") if inputs == "auto" else inputs
        names = [group] if inputs == "local" else group_names(env)
        self.slots = {name: group_spec(env, name).shape[-1] for name in names}
        self.in_keys: list[NestedKey] = [(name, keys.OBSERVATION) for name in names]
        copies = list(self.slots.values())
        features: list[Any]
        if self.inputs == "state":
            self.in_keys, copies = [keys.STATE], [1]
            features = [
                Features(env.observation_spec, keys.STATE, reading_of(env), normalize=normalize)
            ]
        else:
            encoder = {group: encoder} if isinstance(encoder, nn.Module) else encoder
            features = [observation_features(env, g, encoder, normalize=normalize) for g in names]
        self.features, self.widths = nn.ModuleList(features), [part.width for part in features]
        self.width = sum(self.slots.values()) + sum(map(int.__mul__, self.widths, copies))

    def _sources(self, data: TensorDictBase) -> list[tuple[TensorDictBase, Tensor | None]]:
        if self.inputs == "state":
            return [(data, None)]
        return [(agents, present(agents)) for agents in map(data.get, self.slots)]

    def parts(self, data: TensorDictBase) -> list[Tensor]:
        """`[*B, N, width]` for each group, with zeros in empty slots; or the state's."""
        return [f(*source) for f, source in zip(self.features, self._sources(data), strict=True)]

    def row(self, data: TensorDictBase) -> Tensor:
        """`[*B, width]`: all parts, and which slots are empty."""
        parts = [part.flatten(data.ndim) for part in self.parts(data)]
        for agents in map(data.get, self.slots):
            mask = present(agents)
            parts.append(parts[0].new_zeros(agents.shape) if mask is None else (~mask).float())
        return torch.cat(parts, -1)

    def update(self, batch: TensorDictBase) -> None:
        for features, source in zip(self.features, self._sources(batch), strict=True):
            features.update(*source)  # type: ignore[operator]
