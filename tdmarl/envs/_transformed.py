"""What an env must still do under transforms that know nothing of agents."""

import functools

from tensordict import TensorDictBase
from torchrl.envs import EnvBase, Transform, TransformedEnv

from tdmarl import keys
from tdmarl._utils import innermost, random_actions, transforms_of
from tdmarl.masks import blank, groups_in, life_ends, living
from tdmarl.transforms import GroupTransform, changes_actions, keep_raw, wants_raw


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
