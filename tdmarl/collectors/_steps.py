"""The steps of collection, as functions of tensors."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from tdmarl import keys
from tdmarl._compile import (
    Entries,
    NotNow,
    Outcome,
    Parts,
    Program,
    Rollout,
    Speed,
    Step,
    active_tracer,
    stage,
)
from tdmarl._utils import flat, nested, put, written
from tdmarl.collectors._finite import all_finite
from tdmarl.data import note_survey, survey, unmask_fixed
from tdmarl.masks import groups_in
from tdmarl.transforms import rollout_obstacle

Policy = Callable[[TensorDictBase], TensorDictBase]

_ROW, _ENV = "row", "env"  # the two parts of the state
_FINITE, _SURVEY = "all is finite", "survey"


class Played(NamedTuple):
    """Some steps of a rollout.

    Attributes:
        rows: `[envs, time]`, or `None` if there was no step.
        current: the row that the next step starts from.
        is_finite: all that the env has given is finite.
        has_actions: the env must make the next step itself, with the actions in `current`. To draw
            new ones would make whatever has stopped the rollout too rare.
    """

    rows: TensorDictBase | None
    current: TensorDictBase
    is_finite: bool
    has_actions: bool


class Steps:
    """Plays `policy` in `env`.

    For an env of tensor code, `collect_step` is the whole step. Any other env makes its own step,
    and `act` is the half before it.
    """

    def __init__(self, env: EnvBase, policy: Policy, speed: Speed) -> None:
        self._env, self._policy, self._speed = env, policy, speed
        self._policy_guards: set[str] = set()
        modules = policy.modules if isinstance(policy, nn.Module) else tuple
        is_python = any(getattr(part, "runs_eagerly", False) for part in modules())
        options: dict[str, Any] = {"compile": not is_python and speed.compile}
        options["precision"] = speed.precision

        def parts() -> Parts:
            own = self._rollout.parts()
            return Parts([*modules(), *own.watched], own.tunable, own.ignored)

        self._act = Step(
            self._act_step, "the policy", parts=lambda: Parts([*modules()]), strict=True, **options
        )
        self._collect = Step(
            self._collect_step,
            "collection",
            parts=parts,
            exact=True,
            keeps_part=True,
            time_dim=1,
            **options,
        )

    def _collect_step(self, state: Entries, data: Entries, _: object) -> tuple[Entries, Entries]:
        """The policy, the env's step, its transforms and its resets. The result is the row."""
        with torch.no_grad():
            row = self._with_actions(nested(_part(state, _ROW), self._template))
            entries, tracer = flat(row), active_tracer()
            assert tracer is not None
            self._policy_guards.update(where for _, where in tracer.guards)
            draws, guards = len(tracer.draws), len(tracer.guards)
            env, following = self._rollout.step(_part(state, _ENV), entries)
            env, first = self._rollout.reset(env, dict(data), following)
            if len(tracer.draws) > draws and len(tracer.guards) > guards:
                raise NotNow("a step that failed a guard couldn't be repeated with the same draws")
            row.set(keys.NEXT, nested(following, self._template))
            unmask_fixed(row)
            results: dict[Hashable, Tensor] = dict(sorted(flat(row).items()))
            results[_FINITE], self._groups = all_finite(row), groups_in(row)
            if self._needs_survey:
                results[_SURVEY] = survey(row)
        return self._state(entries | first, env), results

    def _state(self, row: Entries, env: Entries) -> dict[Hashable, Tensor]:
        """In an order that doesn't depend on the row's past, so that a resumed run has the same."""
        own = {(_ROW, key): x for key, x in sorted(row.items()) if key not in self._actions}
        return own | {(_ENV, key): x for key, x in env.items()}

    def _act_step(self, state: Entries, row: TensorDictBase, _: object) -> tuple[Entries, Entries]:
        return written(self._with_actions, row), {}

    def _with_actions(self, row: TensorDictBase) -> TensorDictBase:
        with torch.no_grad(), set_exploration_type(self._mode), self._speed.autocast(row.device):
            return self._policy(row)

    @property
    def can_roll_out(self) -> bool:
        is_traced = self._collect.is_traced and rollout_obstacle(self._env) is None
        return is_traced and not self._env.compile_fallback

    def act(self, row: TensorDictBase, mode: ExplorationType, *, is_rare: bool) -> TensorDictBase:
        """`row` with the policy's actions. A step that `is_rare` isn't worth a graph."""
        self._mode, outcome = mode, None
        if self._act.is_traced and not is_rare:
            outcome = self._act.run({}, row.exclude("_step") if "_step" in row else row, key=mode)
        if outcome is None:
            with self._speed.products(row.device):
                return self._with_actions(row)
        put(row, outcome.state)
        return row

    def roll_out(
        self, rollout: Rollout, current: TensorDictBase, mode: ExplorationType, *, is_rare: bool
    ) -> Program[Played | None]:
        """The steps of an env's `Rollout`; or `None`, with the env as it was, if they fail."""
        self._rollout, self._template, self._mode = rollout, current, mode
        self._actions = set(self._env.action_keys)
        has_fixed = any(keys.FIXED in current.get(group) for group in groups_in(current))
        self._needs_survey = has_fixed or not getattr(type(self._env), "is_always_full", False)
        own = {(_ENV, key): key for key in rollout.report}
        report = [_FINITE, *[_SURVEY] * self._needs_survey, *own]
        state = self._state(flat(current), rollout.state)
        key = mode, rollout.key, self._needs_survey
        outcome = yield from stage(
            self._collect.run, state, rollout.data, {}, rollout.steps, key, report, is_rare
        )
        is_broken = outcome is not None and outcome.broken is not None
        if is_broken and self._collect.miss.rpartition(" ")[2] in self._policy_guards:
            self._collect.give_up(self._collect.miss)  # as the policy's actions are wrong there
        if outcome is None or not outcome.count:
            rollout.finish(None, {})
        else:
            values = {key: outcome.report[name] for name, key in own.items()}
            rollout.finish(_part(outcome.state, _ENV), values)
        return outcome and self._played(outcome, current)

    def _played(self, outcome: Outcome, like: TensorDictBase) -> Played:
        rows, row = None, _part(outcome.state, _ROW)
        if outcome.count:
            entries = {key: x for key, x in outcome.results.items() if isinstance(key, tuple)}
            rows = nested(entries, like, outcome.count)
            if self._needs_survey:
                note_survey(rows, self._groups, outcome.report[_SURVEY])
        broken = outcome.broken if self._collect.is_traced else None
        if broken is not None:  # the masks of fixed players are cleared in the results
            own = (key for key in broken if isinstance(key, tuple) and key[0] != keys.NEXT)
            row = {key: row[key] if key[-1] == keys.MASK else broken[key] for key in own}
        is_finite = rows is None or bool(outcome.report[_FINITE].all())
        return Played(rows, nested(row, like), is_finite, broken is not None)


def _part(state: Entries, name: str) -> dict[Any, Tensor]:
    return {key: x for (part, key), x in state.items() if part == name}
