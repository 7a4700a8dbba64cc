"""Playing an env at random, to describe it and to find its faults."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from tdmarl import keys
from tdmarl._utils import attribute_of, forbids_some
from tdmarl.collectors import Collector, check_finite
from tdmarl.comm_models import assumptions
from tdmarl.config import Config, build_env, sharing_fault
from tdmarl.envs import NoRosterError
from tdmarl.errors import ContractError
from tdmarl.masks import acting, flag, living, present

_SLOTS_FOR_A_TRIAL = 1000
_STEPS_TO_COMPARE = 50


@dataclass
class Population:
    """One group's counts. The lists have an entry for each step."""

    slots: int
    observation: str
    action: str
    has_action_mask: bool
    living: list[int] = field(default_factory=list)
    acting: list[int] = field(default_factory=list)
    slots_needed: int = 0
    arrivals: int = 0
    exits: int = 0
    observations_vary: bool = False


@dataclass
class Findings:
    """`faults` holds the first of each kind."""

    groups: dict[str, Population] = field(default_factory=dict)
    state: str | None = None
    has_roster: bool = True
    steps: int = 0
    episodes: int = 0
    assumed: list[str] = field(default_factory=list)
    faults: dict[Any, str] = field(default_factory=dict)

    @contextlib.contextmanager
    def noting(self, kind: str) -> Iterator[None]:
        try:
            yield
        except ContractError as error:
            self.faults.setdefault(kind, error.args[0])


def check(config: Config, steps: int) -> Findings:
    """Play `steps` steps of one copy of the config's env, and the first ones again."""
    findings = Findings()
    with findings.noting("step"), contextlib.ExitStack() as stack:
        try:
            env = build_env(config, config.seed, at_most=1)
        except NoRosterError:
            findings.has_roster = False
            config = dataclasses.replace(config, max_agents=_SLOTS_FOR_A_TRIAL)
            env = build_env(config, config.seed, at_most=1)
        stack.callback(env.close, raise_if_closed=False)
        findings.assumed = assumptions(env, env.group_map, positions=True)
        opening = _play(env, steps, findings)
        env.set_seed(config.seed)
        _compare(env, opening, findings, "the same env, reset again,")
        stack.close()  # some simulators can only be open once
        with contextlib.closing(build_env(config, config.seed, at_most=1)) as again:
            _compare(again, opening, findings, "a second env")
        if fault := sharing_fault(config):
            findings.faults["sharing"] = (
                f"its copies in one process share a simulator: {fault}; train gives each a process "
                "of its own, and with make_env, set workers to num_envs"
            )
    return findings


def _play(env: EnvBase, steps: int, findings: Findings) -> list[TensorDictBase]:
    """Returns the first rows."""
    for group, names in env.group_map.items():
        observation, action = _spaces(env, group)
        masked = keys.ACTION_MASK in env.observation_spec[group]
        masked = masked and attribute_of(env, "gives_masks", True)
        findings.groups[group] = Population(len(names), observation, action, masked)
    if keys.STATE in env.observation_spec:
        findings.state = _describe(env.observation_spec[keys.STATE], 1)
    opening, envs = [], env.batch_size[0]
    for batch in Collector(env, frames_per_batch=1, total_frames=steps * envs):
        with findings.noting("finite"):
            check_finite(batch, env.group_map, findings.steps * envs)
        row = batch[:, 0].exclude("collector")
        for group, population in findings.groups.items():
            _count(population, row, group)
            for data, step in ((row, findings.steps), (row[keys.NEXT], findings.steps + 1)):
                _check_bounds(env, group, data[group], step, findings)
        if findings.steps < _STEPS_TO_COMPARE:
            opening.append(row.clone())
        findings.steps += 1
        findings.episodes += int(row[keys.NEXT, keys.DONE][0])
    return opening


def _count(population: Population, row: TensorDictBase, group: str) -> None:
    before, after = row[group][0], row[keys.NEXT, group][0]
    acts, there = acting(before), present(after)
    population.living.append(int(living(before).sum()))
    population.acting.append(len(before) if acts is None else int(acts.sum()))
    needed = len(after) if there is None else int(there.sum())
    population.slots_needed = max(population.slots_needed, needed)
    population.has_action_mask |= forbids_some(before)
    population.arrivals += int(flag(after, keys.IS_INIT).sum())
    if not row[keys.NEXT, keys.DONE][0]:
        population.exits += int((living(before) & ~living(after)).sum())
    population.observations_vary |= bool(
        (before[keys.OBSERVATION] != after[keys.OBSERVATION]).any()
    )


def _check_bounds(
    env: EnvBase, group: str, agents: TensorDictBase, step: int, findings: Findings
) -> None:
    layout = _layouts(env).get(group)
    for leaf in [] if layout is None else layout.observation:
        values = agents[(keys.OBSERVATION, *leaf.key)].cpu().numpy()
        outside = ~leaf.contains(values) & np.isfinite(values)
        outside[~agents[keys.ALIVE].cpu().numpy()] = False
        for place in np.argwhere(outside)[:1]:
            value = values[tuple(place)] + np.min(getattr(leaf.space, "start", 0))
            findings.faults.setdefault(
                (group, leaf.key),
                f"the {'.'.join((keys.OBSERVATION, *leaf.key))} of agent "
                f"{env.group_map[group][place[1]]!r} holds "
                f"{value:g} at step {step}, "
                f"outside its space {_short(leaf.space)}; widen the space, or clip the value",
            )


def _compare(env: EnvBase, opening: list[TensorDictBase], findings: Findings, who: str) -> None:
    def differs(row: TensorDictBase, expected: TensorDictBase, step: int) -> bool:
        for key, value in row.exclude(*env.action_keys).items(True, True):
            if not torch.allclose(value, expected[key], rtol=0, atol=0, equal_nan=True):
                findings.faults.setdefault(
                    "seed",
                    f"seeding doesn't repeat: with the same seed and actions, {who} differs in "
                    f"{key} at step {step}; draw only from a generator that reset(seed) seeds, "
                    "and keep nothing from earlier episodes",
                )
                return True
        return False

    current = env.reset()
    for step, expected in enumerate(opening):
        if differs(current, expected, step):  # and then its actions may be illegal
            return
        row, current = env.step_and_maybe_reset(current.update(expected.select(*env.action_keys)))
        if differs(row[keys.NEXT], expected[keys.NEXT], step + 1):
            return


def _layouts(env: EnvBase) -> Mapping[str, Any]:
    """The raw env's spaces, unless transforms stand between."""
    return vars(env).get("layouts", {})


def _spaces(env: EnvBase, group: str) -> tuple[str, str]:
    if (layout := _layouts(env).get(group)) is not None:
        return _short(layout.observation_space), _short(layout.action_space)
    specs = env.observation_spec[group, keys.OBSERVATION], env.full_action_spec[group, keys.ACTION]
    return _describe(specs[0], 2), _describe(specs[1], 2)


def _describe(spec: Any, batch_dims: int) -> str:
    if hasattr(spec, "items"):
        return str({key: _describe(part, batch_dims) for key, part in spec.items()})
    return f"{str(spec.dtype).removeprefix('torch.')}{list(spec.shape[batch_dims:])}"


def _short(space: object) -> str:
    text = " ".join(str(space).split())
    return text if len(text) <= 200 else f"{text[:150]} … {text[-45:]}"
