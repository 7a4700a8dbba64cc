"""Comparing a traced or compiled step with VMAS's own, from the same states."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torchrl.envs import EnvBase
from vmas.simulator.environment import Environment

from tdmarl._compile import Untraceable
from tdmarl.envs._base import Entries
from tdmarl.envs._vmas.outside import Path
from tdmarl.envs._vmas.snapshot import Snapshot, describe
from tdmarl.envs._vmas.step import CompiledStep
from tdmarl.envs._vmas.unseeded import unseeded

_STEPS, _ROUNDS = 3, 2
_MOST_GRAPHS = 12  # if this many resets in a row each need a new graph, it is likely that all do
_TOLERANCE, _JITTERS, _SPREADS = 1e-3, 4, 4
_OUTLIERS = 0.01  # the share of env steps in which rounding may tip a threshold, such as a contact


def check(step: CompiledStep, random_actions: Callable[[], Entries]) -> None:
    """Make `step` give up, unless most steps can be traced and those agree with VMAS's.

    The env and its stream are left as they are.
    """
    before, stream = Snapshot(step.plain.env).with_backup(), step.stream.state()

    def actions() -> Entries:
        with step.stream.active():
            return random_actions()

    try:
        if before.outside.clock is not None:
            raise Untraceable(f"it reads {before.outside.clock}, which may change at any step")
        if step.plain.env.grad_enabled:
            raise Untraceable("grad_enabled is set")
        step.stream.seed(0)
        _check_graphs(step, actions)
        _check_results(step, actions)
    except Untraceable as reason:
        step.engine.give_up(str(reason))
    finally:
        before.restore()
        step.stream.load(stream)


def _check_graphs(step: CompiledStep, actions: Callable[[], Entries]) -> None:
    """Raises `Untraceable` if the step has no graph, or needs a new one after each reset."""
    for _ in range(_STEPS):  # a first step may add attributes
        chosen = actions()
        with step.stream.active():
            step.plain.simulate(chosen)
    # A first trace may only find out which of the tensors that it writes to have several names.
    graphs = {step.identity(actions()) or step.identity(actions())}
    if None in graphs:
        raise Untraceable(step.engine.miss)
    while len(graphs) < _MOST_GRAPHS:
        before = Snapshot(step.plain.env)
        with step.stream.active():
            unseeded("reset")(step.plain.env)
        if (graph := step.identity(actions())) is None or graph in graphs:
            return
        graphs.add(graph)
    changes = before.changes(before.again())
    what = f"the Python value {describe(changes[0])}" if changes else "the shapes of its tensors"
    raise Untraceable(f"each change of {what} needs a new graph")


def _check_results(step: CompiledStep, actions: Callable[[], Entries]) -> None:
    misses, compared, outliers, worst = [], 0, 0, dict[Path, int]()
    now = Snapshot(step.plain.env)
    for _ in _states(step):
        now = now.again()
        if (apart := _compare(step, now, actions())) is None:
            misses.append(step.engine.miss)
            continue
        compared += 1
        outliers += int(torch.stack(list(apart.values())).any(0).sum())
        worst = {path: worst.get(path, 0) + int(envs.sum()) for path, envs in apart.items()}
    if len(misses) > compared:
        raise Untraceable(max(misses, key=misses.count))
    if outliers > _OUTLIERS * compared * step.plain.env.num_envs:
        path = max(worst, key=worst.__getitem__)
        raise Untraceable(f"its compiled step gives another {describe(path)} than VMAS does")


def _compare(step: CompiledStep, now: Snapshot, actions: Entries) -> dict[Path, Tensor] | None:
    """Make VMAS's own step. Returns where a compiled one differs, unless it has none to give."""
    env, before, stream = step.plain.env, now.with_backup(), step.stream.state()

    def with_copies(entries: Entries) -> dict[Path, Tensor]:
        return before.again().with_backup().copies() | entries

    def eagerly(jitter: int = 0) -> dict[Path, Tensor]:
        before.restore()
        step.stream.load(stream)
        if jitter:
            _jitter(env, seed=jitter)
        with step.stream.active():
            return with_copies(step.plain.simulate(actions))

    if (entries := step.attempt(actions)) is None:
        eagerly()
        return None
    got = with_copies(entries)
    apart = _differences(got, eagerly(), [], env.num_envs)
    if any(envs.any() for envs in apart.values()):
        others = [eagerly(jitter) for jitter in range(1, _JITTERS + 1)]
        apart = _differences(got, eagerly(), others, env.num_envs)
    return apart


def _jitter(env: Environment, seed: int) -> None:
    """Move each position by its last bit. A joint's force can turn around on that."""
    generator = torch.Generator(env.device).manual_seed(seed)
    for position in (entity.state.pos for entity in env.world.entities):
        side = torch.randn(position.shape, generator=generator, device=env.device)
        position.copy_(position.nextafter(position + side))


def follow(env: EnvBase, steps: int) -> tuple[float, float]:
    """Play on at random, and compare each compiled step with VMAS's own from the same state.

    Returns the shares of env steps that differ, and that ran eagerly.
    """
    step, differing, eager = env._compiled, 0.0, 0
    assert step is not None
    row = env.step_and_maybe_reset(env.rand_action(env.reset()))[1]
    for _ in range(steps):
        before, stream = Snapshot(env.raw_env), step.stream.state()
        row = env.rand_action(row)
        if (apart := _compare(step, before, env._actions(row))) is None:
            eager += 1
        else:
            differing += torch.stack(list(apart.values())).any(0).float().mean().item()
        before.restore()
        step.stream.load(stream)
        row = env.step_and_maybe_reset(row)[1]
    return differing / steps, eager / steps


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
        if torch.equal(got[path], value):
            apart[path] = torch.zeros(envs, dtype=torch.bool, device=value.device)
            continue
        rows = envs if value.shape[:1] == (envs,) and value.numel() else 1
        ours, theirs, *near = (x[path].double().reshape(rows, -1) for x in (got, wanted, *others))
        far = ~torch.isclose(ours, theirs, _TOLERANCE, _TOLERANCE, equal_nan=True)
        if near and value.numel():
            spread = (torch.stack(near) - theirs).abs().nan_to_num(0, 0).amax((0, 2))
            far &= ~((ours - theirs).abs() <= _SPREADS * spread[:, None])
        apart[path] = far.any(1).expand(envs)
    return apart


def _states(step: CompiledStep) -> Iterator[None]:
    """Yields before each step: after a reset of all envs, with contacts, and after one of one."""
    changes: list[Callable[[Environment], object]] = [
        unseeded("reset"),
        _crowd,
        lambda env: unseeded("reset_at")(env, 0),
    ]
    for change in changes * _ROUNDS:
        with step.stream.active():
            change(step.plain.env)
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
