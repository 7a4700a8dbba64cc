"""What an env must still do under transforms that know nothing of agents."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, Transform, TransformedEnv

from tdmarl import keys
from tdmarl._compile import Parts, Rollout
from tdmarl._utils import flat, innermost, nested, random_actions, transforms_of
from tdmarl.masks import blank, groups_in, life_ends, living
from tdmarl.transforms import (
    GroupTransform,
    changes_actions,
    keep_raw,
    raw_entries,
    rollout_obstacle,
    wants_raw,
)

Entries = dict[tuple[str, ...], Tensor]


def with_transform(env: EnvBase, transform: Transform) -> EnvBase:
    """`env.append_transform(transform)`, for any env that `make_env` gives."""
    is_wrapped = isinstance(env, TransformedEnv)
    return adopted((TransformedEnv if is_wrapped else EnvBase).append_transform(env, transform))


def adopted(env: EnvBase) -> EnvBase:
    """`env`, in which a transform that ends an episode, such as `StepCounter`, ends its lives too.

    It stays a plain `TransformedEnv`, since TorchRL only merges nested ones of exactly that class.
    """
    if type(env) is not TransformedEnv:
        return env
    vars(env)["_step"] = functools.partial(_step, env)
    vars(env)["append_transform"] = functools.partial(with_transform, env)
    vars(env)["start_rollout"] = functools.partial(_start_rollout, env)
    base = innermost(env)
    if not getattr(base, "gives_masks", True):
        vars(env)["rand_action"] = functools.partial(random_actions, env)
        if any(map(changes_actions, transforms_of(env))):
            base.drop_masks()  # they would be those of other actions
            env.empty_cache()
    if wants_raw(base):
        keep_raw(env)
    return env


def _step(env: TransformedEnv, tensordict: TensorDictBase) -> TensorDictBase:
    return _with_ended_lives(env, TransformedEnv._step(env, tensordict))


def _with_ended_lives(env: TransformedEnv, following: TensorDictBase) -> TensorDictBase:
    if all(isinstance(part, GroupTransform) for part in transforms_of(env)):
        return following
    for group in groups_in(following):
        agents = following.get(group)
        if keys.ALIVE in agents and keys.TRUNCATED in agents:
            there = agents.get(keys.ALIVE)
            ends = (blank(end, there).unsqueeze(-1) for end in life_ends(following, group))
            agents.update(dict(zip((keys.TERMINATED, keys.TRUNCATED), ends, strict=True)))
            agents.set(keys.MASK, agents.get(keys.MASK) & living(agents))
    return following


def _start_rollout(env: TransformedEnv, steps: int) -> "_TransformedRollout | None":
    inner = None if rollout_obstacle(env) else env.base_env.start_rollout(steps)
    return None if inner is None else _TransformedRollout(env, inner)


class _TransformedRollout:
    """An env's `Rollout` with its transforms, which are called as `TransformedEnv` calls them.

    Their reset runs at every step, with `_reset` true for the envs that are done.
    """

    def __init__(self, env: TransformedEnv, inner: Rollout) -> None:
        self._env, self._inner = env, inner
        self.steps, self.state, self.data = inner.steps, inner.state, inner.data
        self.key, self.report = (inner.key, *map(id, transforms_of(env))), inner.report

    def parts(self) -> Parts:
        own = self._inner.parts()
        transforms = [part for each in transforms_of(self._env) for part in each.modules()]
        return Parts([*own.watched, *transforms], own.tunable, own.ignored)

    def step(self, state: Entries, row: Entries) -> tuple[Entries, Entries]:
        env, base = self._env, self._env.base_env

        def step_base(given: TensorDictBase) -> TensorDictBase:
            nonlocal state
            state, self._following = self._inner.step(state, flat(given))
            return base.nest(self._following)

        given = env.transform.inv(nested(row, env.observation_spec.zero()))
        following = env.transform._step(given, raw_entries(base).step(step_base, given))
        return state, flat(env._step_proc_data(_with_ended_lives(env, following)))

    def reset(self, state: Entries, data: Entries, following: Entries) -> tuple[Entries, Entries]:
        env, base, done = self._env, self._env.base_env, following[keys.DONE,]
        state, first = self._inner.reset(state, data, self._following | {(keys.DONE,): done})
        row = nested(following, env.observation_spec.zero()).exclude(*env.reward_keys)
        given = row.select(*env.state_spec.keys(True, True), strict=False).set("_reset", done)
        given = env.transform._reset_env_preprocess(given)
        new = flat(env.transform._reset(given, raw_entries(base).added_to(base.nest(first))))
        return state, {
            key: x.where(~done.view(-1, *[1] * (x.ndim - 1)), new.get(key, x.new_zeros(())))
            for key, x in flat(row).items()
        }

    def finish(self, state: Entries | None, report: Mapping[Any, np.ndarray]) -> None:
        self._inner.finish(state, report)
