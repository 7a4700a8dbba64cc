"""Measuring a policy."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.collectors import bootstrap_estimate
from torchrl.envs import EnvBase, ExplorationType

from tdmarl import keys
from tdmarl._utils import own_randomness
from tdmarl.collectors import Collector, EpisodeTracker
from tdmarl.errors import UsageError, check_range
from tdmarl.transforms import frozen_statistics


def evaluate(
    env: EnvBase,
    policy: Callable[[TensorDictBase], TensorDictBase] | None,
    episodes: int = 100,
    *,
    sample: bool = False,
    seed: int | None = None,
    max_steps: int = 100_000,
) -> dict[str, Any]:
    """Reset `env` and play `episodes` whole episodes.

    Each env of the batch owes a fixed number of them, so short ones aren't favoured.

    Args:
        env: a batched env with a `group_map`.
        policy: `None` plays at random.
        episodes: how many to play.
        sample: draw actions from the policy, instead of taking the likeliest.
        seed: seeds the env and the sampling, and leaves the global generators as they are.
        max_steps: an episode longer than this is an error.

    Returns:
        `episodes`; the means `length` and `return` (summed over all agents); `return_std`; the
        mean `GROUP/return` (summed over the group's agents); the share of `success`, if the
        env reports it; and the mean `info/NAME` for each of its `info_metrics`. Returns are of the
        env's own rewards. Each of these but `length` has a 95% bootstrap interval over the
        episodes, from `NAME_low` to `NAME_high`.

    Examples:
        >>> from tdmarl import make_env
        >>> evaluate(make_env("vmas/simple", num_envs=2, max_steps=5), None, episodes=3)["length"]
        5.0
    """
    check_range("episodes", episodes, 1)
    mode = ExplorationType.RANDOM if sample else ExplorationType.DETERMINISTIC
    collector = Collector(env, policy, frames_per_batch=1, exploration_type=mode)
    with frozen_statistics(env), contextlib.ExitStack() as stack:
        if isinstance(policy, nn.Module) and policy.training:  # for dropout and the like
            modes = {module: module.training for module in policy.modules()}
            stack.callback(lambda: [module.train(mode) for module, mode in modes.items()])
            policy.eval()
        if seed is not None:
            stack.enter_context(own_randomness(seed))
            env.set_seed(seed)
        table = _play(collector, episodes, max_steps)
    result = {
        "episodes": episodes,
        "length": table["length"].double().mean().item(),
        **_with_interval("return", table["return"]),
        "return_std": table["return"].std(correction=0).item(),
    }
    for group in env.group_map:
        result |= _with_interval(f"{group}/return", table["group_return", group])
    if keys.SUCCESS in table:
        result |= _with_interval(keys.SUCCESS, table[keys.SUCCESS].double())
    for name in getattr(env, "info_metrics", ()):
        result |= _with_interval(f"{keys.INFO}/{name}", table[keys.INFO, name])
    return result


def _with_interval(name: str, values: Tensor) -> dict[str, float]:
    generator = torch.Generator().manual_seed(0)
    interval = bootstrap_estimate(values, statistic="mean", generator=generator)
    ends = {f"{name}_{end}": interval[f"ci_{end}"].item() for end in ("low", "high")}
    return {name: values.mean().item(), **ends}


def _play(collector: Collector, episodes: int, max_steps: int) -> TensorDictBase:
    envs = collector.env.batch_size.numel()
    track = EpisodeTracker(collector.env.group_map, getattr(collector.env, "info_metrics", ()))
    owed = [len(range(i, episodes, envs)) for i in range(envs)]
    started = [0] * envs
    played = []
    for step, batch in enumerate(collector, 1):
        for episode in track(batch).cpu():
            i = int(episode["env"])
            started[i] = step
            if owed[i]:
                owed[i] -= 1
                played.append(episode)
        if len(played) == episodes:
            break
        if step - min(s for s, left in zip(started, owed, strict=True) if left) >= max_steps:
            raise UsageError(f"an episode ran for {max_steps} steps; give the env a time limit")
    return torch.stack(played)
