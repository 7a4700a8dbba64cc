"""A synchronous collector that stays on the env's device."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from tdmarl import keys
from tdmarl._compile import Compiled, Speed, put, written
from tdmarl._utils import load_episodes, pack, random_actions, save_episodes, unpack
from tdmarl.collectors._base import BudgetCollector, Round, one_budget
from tdmarl.collectors._budget import Budget
from tdmarl.collectors._storage import Storage
from tdmarl.data import count, mark_idle
from tdmarl.errors import UsageError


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
        compile: run the policy's step as one compiled graph. The policy may then depend on no
            Python value that changes, other than its modules' attributes.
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
        super().__init__(env, env.batch_size[0], one_budget(frames_per_batch, budget), total_frames)
        self.requested_frames_per_batch = frames_per_batch or self.frames_per_batch
        self.policy = functools.partial(random_actions, env) if policy is None else policy
        self.exploration_type, self._speed = exploration_type, Speed(compile, precision)
        modules = policy.modules if isinstance(policy, nn.Module) else tuple
        self._compiled = (
            Compiled(self._written_by_policy, "the policy", watched=modules) if compile else None
        )
        self._filled = 0
        self._current: TensorDictBase | None = None
        self._storage: Storage | None = None

    def _collect(self) -> TensorDictBase:
        self._filled = 0
        self._fill()
        return self._label(self._rows(0).copy())

    def _play(self, steps: int | None) -> Round:
        start, cut_short = self._filled, False
        with torch.no_grad(), set_exploration_type(self.exploration_type):
            if steps is None:
                self._play_episodes()
            else:
                cut_short = self._play_steps(steps)
        return Round(*count(self._rows(start), self._counted), cut_short)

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
            steps = min(self.frames_per_batch // self.num_envs, self._steps_to_go())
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

    def _play_episodes(self) -> None:
        """Every episode that starts is finished, so that short ones aren't favoured."""
        quota, taken = self.quotas[0], 0
        active = np.arange(self.num_envs) < quota.size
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

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed the env, and start new episodes with the next batch."""
        if self._current is not None:
            self._current = None
            self._break_off()
        return self.env.set_seed(seed, static_seed=static_seed)

    def state_dict(self) -> dict[str, Any]:
        """The counters, and on VMAS and the tasks, the episodes under way with agents' memory."""
        under_way = None if self._current is None else save_episodes(self.env)
        return super().state_dict() | {"under_way": under_way and (under_way, pack(self._current))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Episodes go on where they were if the env could be saved. `restarted` says if not."""
        super().load_state_dict(state_dict)
        under_way: Any = state_dict.get("under_way")
        self.restarted = not (under_way and load_episodes(self.env, under_way[0]))
        self._current = None if self.restarted else unpack(under_way[1], self.env.device)
        if self.restarted:
            self._break_off()
