"""A synchronous collector that stays on the env's device."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.collectors import BaseCollector
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from tdmarl import keys
from tdmarl._actions import random_actions
from tdmarl._by_env import ENV_IDS
from tdmarl._compile import Compiled, Speed, put, written
from tdmarl._errors import UsageError, check_range
from tdmarl._masks import groups_in
from tdmarl._saved import episode_state, load_episode_state, pack, unpack
from tdmarl.collectors._budget import Budget, Quota, quotas
from tdmarl.collectors._counts import count, mark_idle
from tdmarl.collectors._storage import Storage


class Collector(BaseCollector):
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
        compile: run the policy's step as one compiled graph. The policy may then depend on no
            Python value that changes, and its tensors may only change in place.
        precision: `"fp32"`, or `"bf16"` for the policy's matrix products.

    Attributes:
        waiting: the groups whose own batch isn't full after the latest one. Out of lockstep, keep
            the batches for them, and join those along time once they no longer wait.

    Examples:
        >>> from tdmarl import make_env
        >>> env = make_env("vmas/balance", num_envs=4)
        >>> [tuple(batch.shape) for batch in Collector(env, frames_per_batch=12, total_frames=32)]
        [(4, 3), (4, 3), (4, 2)]
    """

    init_random_frames = 0  # read by TorchRL's Trainer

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
        super().__init__()
        if len(env.batch_size) != 1:
            raise UsageError(
                f"the env has batch size {list(env.batch_size)}; give one with a single batch "
                "dimension, from make_env or SerialEnv"
            )
        if (frames_per_batch is None) == (budget is None):
            raise UsageError("a collector needs one size; give either frames_per_batch or budget")
        check_range("frames_per_batch", frames_per_batch, 1)
        check_range("total_frames", total_frames, -1)
        self.env, self.budget = env, budget or Budget(size=frames_per_batch)
        self.policy = functools.partial(random_actions, env) if policy is None else policy
        self.exploration_type, self.total_frames = exploration_type, total_frames
        self._speed = Speed(compile, precision)
        self._compiled = Compiled(self._written_by_policy, "the policy") if compile else None
        self._envs, spec = env.batch_size[0], env.observation_spec
        slots = {group: spec[group].shape[-1] for group in groups_in(spec)}
        self.quotas = quotas(self.budget, slots, self._envs)
        # Masks are only read if the budget depends on them.
        self._counted = (
            slots if self.budget.unit == "agent_steps" or self.budget.min_per_group else ()
        )
        self.frames_per_batch = self._envs * max(1, min(q.steps_left() for q in self.quotas))
        self.requested_frames_per_batch = frames_per_batch or self.frames_per_batch
        self.waiting: list[str] = []
        self.restarted = False
        self._frames = self._filled = self._first_id = 0
        self._current: TensorDictBase | None = None
        self._storage: Storage | None = None
        self._episodes = torch.zeros(self._envs, 1, dtype=torch.long, device=env.device)

    def _steps_for(self, frames: int) -> int:
        return -(-int(frames) // self._envs)

    def _steps_to_go(self) -> float:
        return (
            np.inf if self.total_frames < 0 else self._steps_for(self.total_frames - self._frames)
        )

    def iterator(self) -> Iterator[TensorDictBase]:
        while self._steps_to_go() > 0:
            if self.pre_collect_hook is not None:
                self.pre_collect_hook()
            with torch.no_grad(), set_exploration_type(self.exploration_type):
                batch = self._collect()
            if self.post_collect_hook is not None:
                self.post_collect_hook(batch)
            yield batch

    def _collect(self) -> TensorDictBase:
        self._filled = 0
        full: list[Quota] = []
        while not full:
            start, episodes, early = self._filled, 0, False
            room = self._steps_for(min(quota.check_limit() for quota in self.quotas))
            if self.budget.unit == "episodes":
                episodes = self._play_episodes()
            else:  # no quota can fill up in fewer steps, so there is no need to count sooner
                left = min(quota.steps_left() for quota in self.quotas)
                early = self._play_steps(int(min(left, room, self._steps_to_go())))
            steps, agent_steps = count(self._rows(start), self._counted)
            self._frames += steps
            for quota in self.quotas:
                quota.add(steps, episodes, agent_steps)
            full = [q for q in self.quotas if q.full or early or self._steps_to_go() <= 0]
        for quota in full:
            quota.empty()
        self.waiting = [g for quota in self.quotas if quota not in full for g in quota.groups]
        batch = self._rows(0).copy()
        batch.set(("collector", "traj_ids"), self._trajectory_ids(batch))
        ids = torch.arange(self._envs, device=self._episodes.device) + self._first_id
        batch.set(ENV_IDS, ids[:, None].expand(batch.shape))
        if keys.IDLE in batch:  # TorchRL's Trainer counts by this entry
            batch.set(("collector", "mask"), ~batch.get(keys.IDLE).squeeze(-1))
        return batch

    def _rows(self, start: int) -> TensorDictBase:
        assert self._storage is not None
        return self._storage.data[:, start : self._filled]

    def _step(self) -> TensorDictBase:
        current = self.env.reset() if self._current is None else self._current
        row, self._current = self.env.step_and_maybe_reset(self._act(current))
        return row

    def _act(self, row: TensorDictBase) -> TensorDictBase:
        if self._compiled is None:
            with self._speed.autocast(row.device):
                return self.policy(row)
        seen = row.exclude("_step") if self.budget.unit == "episodes" else row
        put(row, self._compiled(seen, self.exploration_type))
        return row

    def _written_by_policy(self, row: TensorDictBase, mode: ExplorationType) -> dict[Any, Tensor]:
        with self._speed.autocast(row.device):
            return written(self.policy, row)

    def _store(self, row: TensorDictBase) -> None:
        if self._storage is None:
            steps = min(self.frames_per_batch // self._envs, self._steps_to_go())
            self._storage = Storage(row, max(1, int(steps)))
        self._storage.write(self._filled, row)
        self._filled += 1

    def _play_steps(self, steps: int) -> bool:
        """Returns whether the end of an episode cut the batch short."""
        for _ in range(steps):
            self._store(row := self._step())
            if self.budget.until_episode_end and row.get((keys.NEXT, keys.DONE)).any():
                return True
        return False

    def _play_episodes(self) -> int:
        """Every episode that starts is finished, so that short ones aren't favoured."""
        quota, taken = self.quotas[0], 0
        active = np.arange(self._envs) < quota.size
        unstarted, self._current = quota.size - active.sum(), self.env.reset()
        while active.any():
            quota.check_limit(taken)
            steps = torch.tensor(active, device=self._episodes.device)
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
        return quota.size

    def _trajectory_ids(self, batch: TensorDictBase) -> Tensor:
        done = batch.get((keys.NEXT, keys.DONE)).reshape(batch.shape).long()
        ended = self._episodes + done.cumsum(-1)
        self._episodes = ended[:, -1:]
        return (ended - done) * self._envs + torch.arange(self._envs, device=done.device)[:, None]

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed the env, and start new episodes with the next batch."""
        if self._current is not None:
            self._break_off()
        return self.env.set_seed(seed, static_seed=static_seed)

    def _break_off(self) -> None:
        self._current, self._episodes = None, self._episodes + 1
        self._first_id += self._envs

    def state_dict(self) -> dict[str, Any]:
        """The counters, and on VMAS and the tasks, the episodes under way with agents' memory."""
        under_way = None if self._current is None else episode_state(self.env)
        return {
            "frames": self._frames,
            "first_id": self._first_id,
            "episodes": pack(self._episodes),
            "quotas": [quota.state_dict() for quota in self.quotas],
            "env": copy.deepcopy(self.env.state_dict()),
            "under_way": under_way and (under_way, pack(self._current)),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Episodes go on where they were if the env could be saved. `restarted` says if not."""
        self._frames, self._first_id = state_dict["frames"], state_dict["first_id"]
        self._episodes = unpack(state_dict["episodes"], self.env.device)
        for quota, state in zip(self.quotas, state_dict["quotas"], strict=True):
            quota.load_state_dict(state)
        self.env.load_state_dict(state_dict["env"])
        under_way = state_dict["under_way"]
        self.restarted = not (under_way and load_episode_state(self.env, under_way[0]))
        if self.restarted:
            self._break_off()
        else:
            self._current = unpack(under_way[1], self.env.device)

    def shutdown(self, timeout: float | None = None, close_env: bool = True) -> None:
        if close_env and not self.env.is_closed:
            self.env.close()
