"""A batch of JAX envs as a TorchRL env."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdmarl import keys
from tdmarl._compile import Mode, Parts, Rollout
from tdmarl._utils import Reading, or_random, pack, reads_are_free, to_device, unpack
from tdmarl.envs._base import Entries, LegalRandomActions, TeamEnv
from tdmarl.envs._jax.batch import Batch, shared_batch
from tdmarl.envs._jax.game import Game
from tdmarl.envs._options import EnvOptions
from tdmarl.envs._rows import row_of, with_new_episodes
from tdmarl.errors import ContractError, UsageError

Rebuild = Callable[[Mapping[str, Any]], Game]

_STATE, _STUCK = ("_state",), ("_stuck",)  # in a rollout, beside the entries of the row


def jax_env(game: Game, rebuild: Rebuild, options: EnvOptions, recipe: object) -> "JaxEnv":
    options.refuse_slots_and_workers("a JAX env")
    reading = dataclasses.replace(options.reading, action_mask=None)
    dataclasses.replace(options, reading=reading).refuse_conversions("a JAX env")
    batch = shared_batch(game, options, recipe)
    has_masks = any(group.action_mask for group in batch.layout.groups.values())
    return (MaskedJaxEnv if has_masks else JaxEnv)(batch, rebuild, options)


class JaxEnv(TeamEnv):
    """Its whole state is one tensor and the latest row, so it resumes exactly."""

    takes_any_size = True

    def __init__(self, batch: Batch, rebuild: Rebuild, options: EnvOptions) -> None:
        game, layout = batch.game, batch.layout
        super().__init__(layout.groups, options.num_envs, options.device, state=layout.state_space)
        self.raw_env, self.assumed, self.info_metrics = game.env, game.assumed, game.info_metrics
        self.reading = Reading(team_reward=game.team_reward)
        self.rewards_leavers, self.groups_are_rivals = game.rewards_leavers, game.groups_are_rivals
        self._batch, self._rebuild, self._options = batch, rebuild, options
        self._is_compiled = False
        self._set_seed(or_random(options.seed))

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._state = self._batch.seeded(seed, self.batch_size[0])
            self._row: Entries = {}

    def _restart(self, envs: np.ndarray) -> TensorDictBase:
        return self._restarted(to_device(envs if self._row else np.ones_like(envs), self.device))

    def _restarted(self, fresh: Tensor) -> TensorDictBase:
        return self._keep(*self._begin(self._state, self._row, fresh))

    def maybe_reset(self, tensordict: TensorDictBase) -> TensorDictBase:
        done = tensordict.get(keys.DONE).reshape(-1)
        if reads_are_free(self.device) and not done.any():
            return tensordict
        return tensordict.update(self._restarted(done))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if reads_are_free(self.device):
            self._check_masks(self._stuck(self._row).numpy())
        actions = {key: tensordict.get(key) for key in self._batch.layout.action_keys}
        return self._keep(*self._play(self._state, self._row | actions))

    def _keep(self, state: Tensor, row: Entries) -> TensorDictBase:
        self._state, self._row = state, row
        return self.nest(row)

    def _play(self, state: Tensor, row: Entries) -> tuple[Tensor, Entries]:
        state, view = self._batch.step(state, row)
        return state, row_of(view, self.layouts, row)

    def _begin(self, state: Tensor, row: Entries, fresh: Tensor) -> tuple[Tensor, Entries]:
        state, view = self._batch.reset(state, fresh)
        first = row_of(view, self.layouts, None)
        return state, with_new_episodes(row, first, fresh) if row else first

    def _stuck(self, row: Entries) -> Tensor:
        """For each slot of all groups: in some env, its agent must act and has no legal action."""
        stuck = [
            (row[g, keys.MASK] & ~row[g, keys.ACTION_MASK].any(-1)).any(0)
            if group.action_mask
            else row[g, keys.MASK].new_zeros(len(group.agents))
            for g, group in self.layouts.items()
        ]
        return torch.cat(stuck)

    def _check_masks(self, stuck: np.ndarray) -> None:
        if stuck.any():
            agent = [x for agents in self.group_map.values() for x in agents][int(stuck.argmax())]
            raise ContractError(
                f"{agent!r} must act, but its action mask allows nothing; allow one action, such "
                "as a no-op"
            )

    def _set_parameter(self, name: str, value: Any) -> None:
        """JAX compiles an env's attributes into its step, so the env is built again."""
        batch = Batch(self._rebuild(self.changed_parameters | {name: value}), self._options)
        old, new = self._batch.layout, batch.layout
        if (old.groups, old.env_state) != (new.groups, new.env_state):
            raise UsageError(
                f"{name} changes the spaces or the state of this env; set it in env_kwargs, for a "
                "new run"
            )
        self._batch, self.raw_env = batch, batch.game.env

    def episode_state(self) -> Any:
        return pack((self._state, self._row))

    def load_episode_state(self, state: Any) -> bool:
        own, row = unpack(state, self.device)
        if own.shape != self._state.shape:  # another version of the env has saved it
            return False
        self._state, self._row = own, row
        return True

    def render(self) -> np.ndarray:
        """The first env, as an RGB image."""
        return self._batch.draw(self._state)

    def compile_step(self, mode: Mode = True) -> None:
        """JAX has compiled the step. This lets a collector compile all that goes on around it."""
        self._is_compiled = True

    @property
    def compile_fallback(self) -> str | None:
        return None if self._is_compiled else super().compile_fallback

    @property
    def rollout_obstacle(self) -> str | None:
        return None

    def start_rollout(self, steps: int) -> Rollout | None:
        return _JaxRollout(self, steps) if self._is_compiled else None


class MaskedJaxEnv(LegalRandomActions, JaxEnv):
    pass


class _JaxRollout:
    report: Sequence[tuple[str, ...]] = (_STUCK,)

    def __init__(self, env: JaxEnv, steps: int) -> None:
        self._env, self.steps = env, steps
        self.key: Any = env._batch.key
        row = {key: x for key, x in sorted(env._row.items()) if key[1:] != (keys.REWARD,)}
        self.state = {_STATE: env._state, _STUCK: env._stuck(row), **row}
        self.data: Entries = {}

    def parts(self) -> Parts:
        return Parts()

    def step(self, state: Entries, row: Entries) -> tuple[Entries, Entries]:
        env = self._env
        actions = {key: row[key] for key in env._batch.layout.action_keys}
        own, following = env._play(state[_STATE], state | actions)
        return {_STATE: own, _STUCK: state[_STUCK] | env._stuck(state), **following}, following

    def reset(self, state: Entries, data: Entries, following: Entries) -> tuple[Entries, Entries]:
        own, first = self._env._begin(state[_STATE], state, following[keys.DONE,].reshape(-1))
        return {_STATE: own, _STUCK: state[_STUCK], **dict(sorted(first.items()))}, first

    def finish(self, state: Entries | None, report: Mapping[tuple[str, ...], np.ndarray]) -> None:
        if state is not None:
            self._env._check_masks(report[_STUCK])
            self._env._state = state[_STATE]
            self._env._row = {key: x for key, x in state.items() if key not in (_STATE, _STUCK)}
