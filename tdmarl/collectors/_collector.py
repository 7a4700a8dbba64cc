"""A synchronous collector that stays on the env's device."""

import contextlib
import functools
from collections.abc import Callable, Container, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from tdmarl import _ranks as ranks
from tdmarl import keys
from tdmarl._compile import (
    Compiled,
    Loop,
    Replayed,
    Speed,
    can_replay,
    flat,
    lockstep,
    put,
    written,
)
from tdmarl._utils import (
    Pending,
    generator_states,
    load_episodes,
    pack,
    random_actions,
    save_episodes,
    set_generator_states,
    to_device,
    unpack,
)
from tdmarl.collectors._base import BudgetCollector, Round, one_budget
from tdmarl.collectors._budget import Budget
from tdmarl.collectors._finite import all_finite
from tdmarl.collectors._storage import Storage
from tdmarl.data import count, fixed_slots, mark_idle, note_full, unmask_fixed, with_entries_of
from tdmarl.errors import UsageError

Entries = Mapping[Any, Tensor]


class _Broken(Exception):
    """A rollout can't go on. Its `finish` undoes it."""


class Collector(BudgetCollector):
    """Steps a batched env with a policy, and yields batches of shape `[envs, time]`.

    Every batch is a view of the same preallocated storage, on the env's device, and the next
    one overwrites it: `clone()` a batch to keep it. Episodes carry on from batch to batch. The
    policy is used as it is, not copied, so its weights need no syncing.

    With a budget in episodes, a batch starts that many and plays each to its end. The rows of an
    env that has finished are marked `idle`.

    Args:
        env: an env with one batch dimension, from tdmarl or TorchRL.
        policy: writes the actions into a TensorDict. Random legal actions by default.
        frames_per_batch: env steps in a batch, rounded up to a whole step of all envs.
        budget: says when a batch is full, in place of `frames_per_batch`.
        total_frames: env steps in all, rounded up likewise, or to whole batches of episodes. The
            last batch may be shorter. -1 never stops.
        exploration_type: how the policy chooses its actions.
        compile: run the policy's step as one compiled graph; and with a compiled env, make all of a
            batch's steps without a wait for the device. The policy may then depend on no
            Python value that changes, other than its modules' attributes.
        precision: `"fp32"`, or `"bf16"` or `"tf32"` for the policy's matrix products.

    Attributes:
        waiting: the groups whose own batch isn't full after the latest one. Out of lockstep, keep
            the batches for them, and join those along time once they no longer wait.
        is_finite: all that the env gave in the latest batch is known to be finite.
        failed: an error ended the latest batch. `state_dict` then has the counts from before it.

    Examples:
        >>> from tdmarl import make_env
        >>> env = make_env("vmas/balance", num_envs=4)
        >>> [tuple(batch.shape) for batch in Collector(env, frames_per_batch=12, total_frames=32)]
        [(4, 3), (4, 3), (4, 2)]
    """

    def __init__(
        self,
        env: EnvBase,
        policy: Callable[[TensorDictBase], TensorDictBase] | None = None,
        *,
        frames_per_batch: int | None = None,
        budget: Budget | None = None,
        total_frames: int = -1,
        exploration_type: ExplorationType = ExplorationType.RANDOM,
        compile: bool = False,
        precision: str = "fp32",
    ) -> None:
        if len(env.batch_size) != 1:
            raise UsageError(
                f"the env has batch size {list(env.batch_size)}; give one with a single batch "
                "dimension, from make_env or SerialEnv"
            )
        budget = one_budget(frames_per_batch, budget)
        super().__init__(env, env.batch_size[0], budget, total_frames, policy)
        self.requested_frames_per_batch = frames_per_batch or self.frames_per_batch
        self.policy = functools.partial(random_actions, env) if policy is None else policy
        self.exploration_type, self._speed = exploration_type, Speed(compile, precision)
        modules = policy.modules if isinstance(policy, nn.Module) else tuple
        compile = compile and not any(getattr(part, "runs_eagerly", False) for part in modules())
        self._compiled = (
            Compiled(self._written_by_policy, "the policy", watched=modules) if compile else None
        )
        self._replayed, self._loop = Replayed("a batch's collection"), Loop("collection")
        self._filled, self.is_finite = 0, False
        self._current: TensorDictBase | None = None
        self._storage: Storage | None = None

    def _collect(self) -> TensorDictBase:
        self._filled, self.is_finite = 0, True
        self._fill()
        batch = self._label(self._rows(0).copy())
        has_gaps = keys.IDLE in batch or fixed_slots(batch)
        if getattr(type(self.env), "is_always_full", False) and not has_gaps:
            note_full(batch)
        return batch

    def _play(self, steps: int | None) -> Round:
        start, cut_short, device = self._filled, False, self.env.device
        with (
            torch.no_grad(),
            set_exploration_type(self.exploration_type),
            self._speed.products(device),
        ):
            if steps is None:
                self._play_episodes()
            else:
                cut_short = self._play_steps(steps)
        unmask_fixed(rows := self._rows(start))
        return Round(*count(rows, self._counted), cut_short)

    def _rows(self, start: int) -> TensorDictBase:
        assert self._storage is not None
        return self._storage.data[:, start : self._filled]

    def _step(self) -> TensorDictBase:
        current = self.env.reset() if self._current is None else self._current
        row, self._current = self.env.step_and_maybe_reset(self._act(current))
        self.is_finite = False  # as far as is known
        return row

    def _act(self, row: TensorDictBase) -> TensorDictBase:
        if self._compiled is None:
            with self._speed.autocast(row.device):
                return self.policy(row)
        seen = row.exclude("_step") if self.budget.unit == "episodes" else row
        put(row, self._compiled(seen, self.exploration_type))
        return row

    def _written_by_policy(self, row: Any, mode: ExplorationType) -> dict[Any, Tensor]:
        row = row if isinstance(row, TensorDictBase) else self._nested(row)
        with self._speed.autocast(row.device):
            return written(self.policy, row)

    def _nested(self, entries: Mapping[Any, Tensor]) -> TensorDictBase:
        assert self._current is not None
        row = self._current.empty(recurse=True)
        put(row, entries)
        return row

    def _store(self, row: TensorDictBase) -> None:
        if self._storage is None:
            steps = min(self.frames_per_batch // self.num_envs, self._steps_to_go())
            self._storage = Storage(row, max(1, int(steps)))
        self._storage.write(self._filled, flat(row))
        self._filled += 1

    def _roll_out(self, steps: int) -> bool:
        """The steps of `_play_steps`, with one read of the device for them all.

        Returns false, with nothing changed, if they can't be made so or a guard fails.
        """
        policy, storage = self._compiled, self._storage
        assert storage is not None
        if policy is None or policy.obstacle:
            return False
        can_start = hasattr(type(self.env), "start_rollout") and not self.budget.until_episode_end
        if (rollout := self.env.start_rollout(steps) if can_start else None) is None:
            return False
        randomness = generator_states(self.env.device)
        play = self._play_together if lockstep() else self._play_alone
        row, is_finite = play(rollout, dict(sorted(flat(self._current).items())), steps)
        if not rollout.finish():
            set_generator_states(randomness)
            return False
        self._current, self._filled = self._nested(row), self._filled + steps
        self.is_finite &= bool(is_finite.get()[0])
        return True

    def _advance(
        self, rollout: Any, row: Entries, actions: Container[Any]
    ) -> tuple[Entries, Entries]:
        """The next row, and what is stored of this step."""
        assert self._compiled is not None
        row = {**row, **self._compiled(row, self.exploration_type)}
        if (results := rollout.step(row)) is None:
            raise _Broken
        stored = row | {(keys.NEXT, *key): x for key, x in results[0].items()}
        return {key: x for key, x in row.items() if key not in actions} | results[1], stored

    def _play_alone(self, rollout: Any, first: Entries, steps: int) -> tuple[Entries, Pending]:
        """The last row, and whether all is finite."""
        policy, storage = self._compiled, self._storage
        assert policy is not None
        assert storage is not None
        start, actions = self._filled, set(self.env.action_keys)
        versions = policy.version(), rollout.version(), storage.version(start + steps)
        is_replayed = can_replay(self.env.device) and None not in versions

        def play(given: Entries) -> Entries:
            row: Entries = _part(given, "row")
            if is_replayed:
                rollout.state = _part(given, "env")
            with contextlib.suppress(_Broken):
                for t in range(start, start + steps):
                    row, stored = self._advance(rollout, row, actions)
                    storage.write(t, stored)
            is_finite = all_finite(storage.data[:, start : start + steps])
            return _parts(row=row, env=rollout.state if is_replayed else {}, finite={(): is_finite})

        given = _parts(row=first, env=rollout.state if is_replayed else {})
        key = (*versions, start, steps, self.exploration_type) if is_replayed else None
        ends = self._replayed(play, given, key, generators=rollout.generators)
        if is_replayed:
            rollout.state = _part(ends, "env")
            storage.note_writes()
        return _part(ends, "row"), Pending(ends["finite", ()])

    def _play_together(self, rollout: Any, first: Entries, steps: int) -> tuple[Entries, Pending]:
        """The same, in the kernels of all runs of a lockstep."""
        policy, storage, actions = self._compiled, self._storage, set(self.env.action_keys)
        assert policy is not None
        assert storage is not None
        if rollout.version() is None:
            return self._play_alone(rollout, first, steps)

        def step(state: Entries, _: Entries) -> tuple[Entries, Entries]:
            row, stored = self._advance(rollout, _part(state, "row"), actions)
            return _parts(row=row, env=rollout.state), {**stored, (): all_finite(stored)}

        def key() -> Hashable | None:
            versions = policy.version(guards=True), rollout.version()
            return None if None in versions else (*versions, self.exploration_type)

        state = _parts(row=first, env=dict(sorted(rollout.state.items())))
        try:
            ends, rows = self._loop(step, state, key, steps, generators=rollout.generators)
        except _Broken:
            return first, Pending(torch.zeros(()))
        rollout.state = _part(ends, "env")
        storage.write_steps(self._filled, rows)
        return _part(ends, "row"), Pending(rows[()].all())

    def _play_steps(self, steps: int) -> bool:
        """Returns whether the end of an episode cut the batch short."""
        has_tried = False
        for left in range(steps, 0, -1):
            if not has_tried and self._storage is not None and self._current is not None:
                has_tried = True
                if self._roll_out(left):
                    break
            self._store(row := self._step())
            if self.budget.until_episode_end and row.get((keys.NEXT, keys.DONE)).any():
                return True
        return False

    def _play_episodes(self) -> None:
        """Every episode that starts is finished, so that short ones aren't favoured."""
        quota, taken = self.quotas[0], 0
        active = np.arange(self.num_envs) < (episodes := ranks.share(quota.size))
        unstarted, self._current = episodes - active.sum(), self.env.reset()
        while active.any():
            quota.check_limit(taken)
            steps = to_device(active.copy(), self._episodes.device)
            if not active.all():  # envs that can skip a step will
                self._current.set("_step", steps)
            row = self._step().exclude("_step").copy()
            self._current.pop("_step", None)
            mark_idle(row, ~steps)
            self._store(row)
            taken += int(active.sum())
            ended = np.flatnonzero(row.get((keys.NEXT, keys.DONE)).cpu().numpy())
            active[ended[unstarted:]] = False
            unstarted = max(0, unstarted - len(ended))

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed the env, and start new episodes with the next batch."""
        if self._current is not None:
            self._current = None
            self._break_off()
        return self.env.set_seed(seed, static_seed=static_seed)

    def state_dict(self) -> dict[str, Any]:
        """The counters, and on VMAS and the tasks, the episodes under way with agents' memory."""
        under_way = None if self._current is None or self.failed else save_episodes(self.env)
        return super().state_dict() | {"under_way": under_way and (under_way, pack(self._current))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Episodes go on where they were if the env could be saved. `restarted` says if not."""
        super().load_state_dict(state_dict)
        under_way: Any = state_dict.get("under_way")
        self.restarted = not (under_way and load_episodes(self.env, under_way[0]))
        self._current = None if self.restarted else unpack(under_way[1], self.env.device)
        if self._current is None:
            self._break_off()
        else:  # an earlier format's row may lack some entries
            self._current = with_entries_of(self._current, self.env.observation_spec.zero())
        self._changes.forget_own()


def _parts(**parts: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
    return {(name, key): x for name, entries in parts.items() for key, x in entries.items()}


def _part(joined: Mapping[Any, Tensor], name: str) -> dict[Any, Tensor]:
    return {key: x for (own, key), x in joined.items() if own == name}
