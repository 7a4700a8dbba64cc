"""Comparing a compiled step with VMAS's own, from the same states.

`step` is a `CompiledStep`, and `env` a `VmasAdapter`. Both import this module.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from vmas.simulator.environment import Environment

from tdmarl import keys
from tdmarl._compile import Untraceable
from tdmarl._utils import storage_of
from tdmarl.envs._vmas.snapshot import Path, Snapshot, describe
from tdmarl.envs._vmas.stream import unseeded

_STEPS, _RESETS, _ROUNDS = 3, 20, 2
_TOLERANCE, _JITTERS, _SPREADS = 1e-3, 4, 4
_OUTLIERS = 0.01  # the share of env steps in which rounding may tip a threshold, such as a contact


def sharing(tensors: Sequence[Tensor]) -> list[int]:
    """For each tensor, the first that is the same object; then the first on the same memory."""
    first: dict[int, int] = {}
    memories = [storage_of(tensor) for tensor in tensors]
    return [
        *map(first.setdefault, map(id, tensors), itertools.count()),
        *map(first.setdefault, memories, itertools.count()),
    ]


def check(step: Any, random_actions: Callable[[], list[Tensor]]) -> None:
    """Raises `Untraceable` unless most steps can be compiled, and those agree with eager ones."""
    step.stream.seed(0)

    def actions() -> list[Tensor]:
        with step.stream.active():
            return random_actions()

    _trace_without_compiling(step, actions)
    misses, compared, outliers, worst = [], 0, 0, dict[Path, int]()
    for _ in _states(step):
        if (apart := _compare(step, actions())) is None:
            misses.append(step.miss)
            continue
        compared += 1
        outliers += int(torch.stack(list(apart.values())).any(0).sum())
        worst = {path: worst.get(path, 0) + int(envs.sum()) for path, envs in apart.items()}
    if len(misses) > compared:
        raise Untraceable(max(misses, key=misses.count))
    if outliers > _OUTLIERS * compared * step.env.num_envs:
        path = max(worst, key=worst.__getitem__)
        raise Untraceable(f"its compiled step gives another {describe(path)} than VMAS does")


def _compare(step: Any, actions: list[Tensor]) -> dict[Path, Tensor] | None:
    """Make VMAS's own step. Returns where a compiled one differs, unless it has none to give."""
    env = step.env
    before, stream = Snapshot(env, restorable=True), step.stream.state()

    def eagerly(jitter: int = 0) -> dict[Path, Tensor]:
        before.restore()
        step.stream.load(stream)
        if jitter:
            _jitter(env, seed=jitter)
        with step.stream.active():
            entries = step.simulate(actions)
        return _with_copies(env, entries)

    if (entries := step.attempt(actions)) is None:
        eagerly()
        return None
    got = _with_copies(env, entries)
    apart = _differences(got, eagerly(), [], env.num_envs)
    if any(envs.any() for envs in apart.values()):
        others = [eagerly(jitter) for jitter in range(1, _JITTERS + 1)]
        apart = _differences(got, eagerly(), others, env.num_envs)
    return apart


def _with_copies(env: Environment, entries: dict[Path, Tensor]) -> dict[Path, Tensor]:
    return {path: x.detach().clone() for path, x in (Snapshot(env).tensors | entries).items()}


def _jitter(env: Environment, seed: int) -> None:
    """Move each position by its last bit. A joint's force can turn around on that."""
    generator = torch.Generator(env.device).manual_seed(seed)
    for position in (entity.state.pos for entity in env.world.entities):
        side = torch.randn(position.shape, generator=generator, device=env.device)
        position.copy_(position.nextafter(position + side))


def follow(env: Any, steps: int) -> tuple[float, float]:
    """Play on at random, and compare each compiled step with VMAS's own from the same state.

    Returns the shares of env steps that differ, and that ran eagerly.
    """
    step, differing, eager = env._compiled, 0.0, 0
    assert step is not None
    row = env.step_and_maybe_reset(env.rand_action(env.reset()))[1]
    for _ in range(steps):
        before, stream = Snapshot(step.env, restorable=True), step.stream.state()
        row = env.rand_action(row)
        if (apart := _compare(step, [row[group, keys.ACTION] for group in env.group_map])) is None:
            eager += 1
        else:
            differing += torch.stack(list(apart.values())).any(0).float().mean().item()
        before.restore()
        step.stream.load(stream)
        row = env.step_and_maybe_reset(row)[1]
    return differing / steps, eager / steps


def _trace_without_compiling(step: Any, actions: Callable[[], list[Tensor]]) -> None:
    """Tracing is quick, and finds most obstacles."""
    for _ in range(_STEPS):  # a first step may add attributes
        chosen = actions()
        with step.stream.active():
            step.simulate(chosen)
    if isinstance(trace := step.find(actions())[2], str):
        raise Untraceable(trace)
    for _ in range(_RESETS):
        with step.stream.active():
            unseeded("reset")(step.env)
        if not step.is_new(actions()):
            break


def _differences(
    got: dict[Path, Tensor], wanted: dict[Path, Tensor], others: list[dict[Path, Tensor]], envs: int
) -> dict[Path, Tensor]:
    """By entry, the envs in which it differs by more than rounding.

    `others` are VMAS's results from states that differ only by rounding.
    """
    apart = {}
    for path, value in wanted.items():
        if (got[path].shape, got[path].dtype) != (value.shape, value.dtype):
            raise Untraceable(f"its compiled step gives {describe(path)} another shape or dtype")
        rows = envs if value.shape[:1] == (envs,) and value.numel() else 1
        ours, theirs, *near = (x[path].double().reshape(rows, -1) for x in (got, wanted, *others))
        far = ~torch.isclose(ours, theirs, _TOLERANCE, _TOLERANCE, equal_nan=True)
        if near and value.numel():
            spread = (torch.stack(near) - theirs).abs().nan_to_num(0, 0).amax((0, 2))
            far &= ~((ours - theirs).abs() <= _SPREADS * spread[:, None])
        apart[path] = far.any(1).expand(envs)
    return apart


def _states(step: Any) -> Iterator[None]:
    """Yields before each step: after a reset of all envs, with contacts, and after one of one."""
    changes: list[Callable[[Environment], object]] = [
        unseeded("reset"),
        _crowd,
        lambda env: unseeded("reset_at")(env, 0),
    ]
    for change in changes * _ROUNDS:
        with step.stream.active():
            change(step.env)
        yield from itertools.repeat(None, _STEPS)


def _crowd(env: Environment) -> None:
    """Put each agent up against another entity."""
    solid = [entity for entity in env.world.entities if entity.collide]
    joined = {e for joint in env.world.joints for e in (joint.entity_a, joint.entity_b)}
    for agent in env.world.agents:
        others = [entity for entity in solid if entity is not agent]
        if agent.movable and agent not in joined and others:
            places = torch.stack([entity.state.pos for entity in others], 1)
            chosen = torch.randint(len(others), (env.num_envs, 1, 1), device=env.device)
            offset = agent.shape.circumscribed_radius() * torch.randn_like(agent.state.pos)
            agent.state.pos = places.take_along_dim(chosen, 1).squeeze(1) + offset
