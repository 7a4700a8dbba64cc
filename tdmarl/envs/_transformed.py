"""Keeping the agents' flags true to the episode's under stock transforms."""

import functools

from tensordict import TensorDictBase
from torchrl.envs import Compose, EnvBase, Transform, TransformedEnv

from tdmarl import keys
from tdmarl.masks import blank, groups_in, life_ends, living
from tdmarl.transforms import GroupTransform


def ending_lives(env: EnvBase) -> EnvBase:
    """`env`, in which a transform that ends an episode, such as `StepCounter`, ends its lives too.

    It stays a plain `TransformedEnv`, since TorchRL only merges nested ones of exactly that class.
    """
    if type(env) is TransformedEnv:
        vars(env)["_step"] = functools.partial(_step, env)
    return env


def _step(env: TransformedEnv, tensordict: TensorDictBase) -> TensorDictBase:
    following = TransformedEnv._step(env, tensordict)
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


def transforms_of(env: EnvBase) -> list[Transform]:
    """In the order in which they act on what the env gives."""
    if not isinstance(env, TransformedEnv):
        return []
    parts = env.transform if isinstance(env.transform, Compose) else [env.transform]
    return [*transforms_of(env.base_env), *parts]
