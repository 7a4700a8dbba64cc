"""An env that has another's specs and random data, for transforms to be built on and tried in."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from tensordict import TensorDictBase
from torch.nn.parameter import UninitializedBuffer, is_lazy
from torchrl.data import Composite
from torchrl.envs import EnvBase, Transform

from tdmarl import keys
from tdmarl._utils import group_map_of, spec_without
from tdmarl.masks import groups_in
from tdmarl.transforms._specs import flag_spec

_ENDS = keys.DONE, keys.TERMINATED, keys.TRUNCATED


class Layout(NamedTuple):
    """The specs of one env of a batch, on the CPU, and the names of its agents."""

    observation: Composite
    action: Composite
    reward: Composite
    group_map: Mapping[str, Sequence[str]]

    @classmethod
    def of(cls, env: EnvBase) -> Self:
        specs = env.full_observation_spec, env.full_action_spec, env.full_reward_spec
        seen, action, reward = (x[(0,) * x.ndim].to("cpu").clone() for x in specs)
        for group in groups_in(seen):
            seen[group] = agents = spec_without(seen[group], keys.RAW)
            for key in (keys.ALIVE, keys.MASK):
                agents[key] = flag_spec(*agents.shape, device=seen.device)
            agents[keys.IS_INIT] = flag_spec(*agents.shape, 1, device=seen.device)
        return cls(seen, action, reward, group_map_of(env))

    def with_groups(self, groups: Mapping[str, tuple[str, int]]) -> "Layout":
        """By each new group's name, the group that it is like and its number of slots."""

        def changed(spec: Composite) -> Composite:
            result = spec_without(spec, *groups_in(spec))
            for name, (old, slots) in groups.items():
                if old in groups_in(spec):
                    own = spec[old]
                    result[name] = (own if own.shape[0] == slots else own[0].expand(slots)).clone()
            return result

        names = {name: [f"{name}_{i}" for i in range(n)] for name, (_, n) in groups.items()}
        return Layout(changed(self.observation), changed(self.action), changed(self.reward), names)

    def under(self, transforms: Iterable[Transform], envs: int = 1, device: Any = "cpu") -> EnvBase:
        """A `StandIn` with copies of these transforms."""
        env: EnvBase = StandIn(self, envs, device)
        for transform in transforms:
            env = env.append_transform(detached(transform).to(device))
        _ = env.input_spec, env.output_spec  # which some transforms set themselves up by
        return env


def detached(transform: Transform) -> Transform:
    """A copy that belongs to no env."""
    lazy = {id(x): UninitializedBuffer() for x in transform.buffers() if is_lazy(x)}
    return copy.deepcopy(transform.clone(), lazy)  # torch can't copy those


class StandIn(EnvBase):
    """Every slot acts. Its first env's episodes last three steps, and the others' go on.

    Attributes:
        given: a copy of each row that it has given, at a step or a reset.
        taken: a copy of the row that each step got.
    """

    def __init__(self, layout: Layout, envs: int, device: Any) -> None:
        super().__init__(device=device, batch_size=[envs])
        self.group_map, self.given, self.taken = layout.group_map, list[Any](), list[Any]()
        self.full_observation_spec, self.full_action_spec, self.full_reward_spec = (
            spec.expand(envs).clone().to(device) for spec in layout[:3]
        )
        ends = {key: flag_spec(envs, 1, device=device) for key in _ENDS}
        self.full_done_spec = Composite(ends, shape=[envs], device=device)

    def _row(self, *, is_first: bool) -> TensorDictBase:
        row = self.full_observation_spec.rand().update(self.full_done_spec.zero())
        row.update(self.full_reward_spec.zero() if is_first else self.full_reward_spec.rand())
        for agents in map(row.get, self.group_map):
            for key, value in agents.items(True, True):
                if key in (keys.ALIVE, keys.MASK, keys.ACTION_MASK) or key[0] == keys.ACTION_MASK:
                    value.fill_(True)
                elif key in (keys.IS_INIT, *_ENDS):
                    value.fill_(is_first and key == keys.IS_INIT)
        if not is_first and len(self.taken) % 3 == 0:
            row.get(keys.DONE)[0] = row.get(keys.TERMINATED)[0] = True
        self.given.append(row.clone())
        return row.exclude(*self.reward_keys) if is_first else row

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        self.taken.append(tensordict.clone())
        return self._row(is_first=False)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        return self._row(is_first=True)

    def _set_seed(self, seed: int | None) -> None:
        torch.default_generator.manual_seed(seed or 0)
