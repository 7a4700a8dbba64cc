"""A policy's weights as a checkpoint holds them."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torchrl.envs import EnvBase, Transform

from tdmarl._utils import apply_changes, changes_of, env_state, load_env_state, transforms_of
from tdmarl.comm_models import Actor, SuperAgent
from tdmarl.config import source_transforms
from tdmarl.errors import UsageError, check_choice
from tdmarl.tasks import Task
from tdmarl.transforms import apply_in_view, changes_in_view, keeps_the_view


def saved_substitutes(policy: SuperAgent) -> dict[str, Actor]:
    """The actors that play single agents, by the first of those."""
    each = getattr(policy, "substitutes", ())
    return {x.agents[0]: x.policy for x in each if isinstance(x.policy, Actor)}


def policy_state(env: EnvBase, policy: SuperAgent) -> dict[str, Any]:
    """The weights, who they are for, and the statistics of the env's and the guests' transforms."""
    players = saved_substitutes(policy) | policy.actors
    return {
        "lenses": {name: x.lens.statistics() for name, x in players.items() if x.lens is not None},
        "masked": [group for group, actor in policy.actors.items() if actor.has_met_masks],
        "source_transforms": kinds_of(source_transforms(env)),
        "changed_transforms": changes_in_view(transforms_of(env)),
        "changed_actors": {name: changes_of(actor) for name, actor in players.items()},
        "actors": {group: actor.state_dict() for group, actor in policy.actors.items()},
        "substitutes": {name: x.state_dict() for name, x in saved_substitutes(policy).items()},
        "groups": {group: list(agents) for group, agents in env.group_map.items()},
        "env": env_state(env),
    }


def kinds_of(transforms: Sequence[Transform]) -> list[str]:
    """The names of those that change what a policy sees or does."""
    return [type(part).__name__ for part in transforms if not keeps_the_view(part)]


def load_statistics(saved: Mapping[str, Any], env: EnvBase) -> None:
    """Give `env` the statistics of another's transforms. A task's own buffers stay as they are."""
    if saved.keys() != env_state(env).keys():
        raise UsageError("the saved policy's env had other transforms; keep them as they were")
    if not isinstance(env, Task):
        load_env_state(env, saved, episodes=False)


def load_policy(saved: Mapping[str, Any], env: EnvBase, policy: SuperAgent) -> None:
    for group, actor in policy.actors.items():
        check_choice("group", group, list(saved["actors"]))
        load_actor(saved["actors"][group], actor)
        actor.has_met_masks = group in saved["masked"]
    for name, actor in saved_substitutes(policy).items():
        load_actor(saved["substitutes"][name], actor)
    for name, actor in (saved_substitutes(policy) | policy.actors).items():
        apply_changes(actor, saved["changed_actors"][name])
        if actor.lens is not None:
            actor.lens.load_statistics(saved["lenses"][name])
    apply_in_view(transforms_of(env), saved["changed_transforms"])
    load_statistics(saved["env"], env)


def load_actor(saved: Mapping[str, Any], actor: Actor) -> None:
    if cause := misfit(saved, actor):
        raise UsageError(
            f"the saved policy doesn't fit group {actor.group!r} ({cause}); keep the spaces and "
            "model options as they were in training, and the team's size too with a concat "
            "channel, agent_index or separate parameters"
        )
    actor.load_state_dict(saved)


def misfit(saved: Mapping[str, Any], module: nn.Module) -> str | None:
    own = module.state_dict()
    for name in sorted(own.keys() ^ saved.keys()):
        return f"{name} is only in the {'saved' if name in saved else 'new'} model"
    for name, weight in own.items():
        if isinstance(weight, Tensor) and saved[name].shape != weight.shape:
            return f"{name} is {list(saved[name].shape)}, not {list(weight.shape)}"
    return None
