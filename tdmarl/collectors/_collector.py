"""A synchronous collector that stays on the env's device."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.collectors import BaseCollector
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from tdmarl import keys
from tdmarl._actions import random_actions
from tdmarl._errors import UsageError, check_range


class Collector(BaseCollector):
    """Steps a batched env with a policy, and yields batches of shape `[envs, time]`.

    Every batch is a view of the same preallocated storage, on the env's device, and the next
    one overwrites it: `clone()` a batch to keep it. Episodes carry on from batch to batch. The
    policy is used as it is, not copied, so its weights need no syncing.

    Args:
        env: an env with one batch dimension, from tdmarl or TorchRL.
        policy: writes the actions into a TensorDict. Random legal actions by default.
        frames_per_batch: env steps in a batch, rounded up to a whole step of all envs.
        total_frames: env steps in all, rounded up likewise; the last batch may be shorter.
            -1 never stops.
        exploration_type: how the policy chooses its actions.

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
        frames_per_batch: int,
        total_frames: int = -1,
        exploration_type: ExplorationType = ExplorationType.RANDOM,
    ) -> None:
        super().__init__()
        if len(env.batch_size) != 1:
            raise UsageError(
                f"the env has batch size {list(env.batch_size)}; give one with a single batch "
                "dimension, from make_env or SerialEnv"
            )
        check_range("frames_per_batch", frames_per_batch, 1)
        check_range("total_frames", total_frames, -1)
        self.env = env
        self.policy = functools.partial(random_actions, env) if policy is None else policy
        self.exploration_type = exploration_type
        self._envs = env.batch_size[0]
        self.requested_frames_per_batch = frames_per_batch
        self.frames_per_batch = self._steps_for(frames_per_batch) * self._envs
        self.total_frames = total_frames
        self._frames = 0
        self._current: TensorDictBase | None = None
        self._storage: _Storage | None = None
        self._episodes = torch.zeros(self._envs, 1, dtype=torch.long, device=env.device)

    def _steps_for(self, frames: int) -> int:
        return -(-int(frames) // self._envs)

    def iterator(self) -> Iterator[TensorDictBase]:
        while self.total_frames < 0 or self._frames < self.total_frames:
            frames = self.frames_per_batch
            if self.total_frames >= 0:
                frames = min(frames, self.total_frames - self._frames)
            if self.pre_collect_hook is not None:
                self.pre_collect_hook()
            batch = self._collect(self._steps_for(frames))
            self._frames += env_steps(batch)
            if self.post_collect_hook is not None:
                self.post_collect_hook(batch)
            yield batch

    @torch.no_grad()
    def _collect(self, steps: int) -> TensorDictBase:
        current = self.env.reset() if self._current is None else self._current
        with set_exploration_type(self.exploration_type):
            for t in range(steps):
                row, current = self.env.step_and_maybe_reset(self.policy(current))
                if self._storage is None:
                    self._storage = _Storage(row, steps)
                self._storage.write(t, row)
        self._current = current
        assert self._storage is not None
        batch = self._storage.data[:, :steps].copy()
        batch.set(("collector", "traj_ids"), self._trajectory_ids(batch))
        if keys.IDLE in batch:  # TorchRL's Trainer counts by this entry
            batch.set(("collector", "mask"), ~batch.get(keys.IDLE).squeeze(-1))
        return batch

    def _trajectory_ids(self, batch: TensorDictBase) -> Tensor:
        done = batch.get((keys.NEXT, keys.DONE)).reshape(batch.shape).long()
        ended = self._episodes + done.cumsum(-1)
        self._episodes = ended[:, -1:]
        return (ended - done) * self._envs + torch.arange(self._envs, device=done.device)[:, None]

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed the env, and start new episodes with the next batch."""
        self._drop_episodes()
        return self.env.set_seed(seed, static_seed=static_seed)

    def state_dict(self) -> dict[str, Any]:
        """The counters. Episodes under way aren't saved: loading starts new ones."""
        return {"frames": self._frames, "episodes": self._episodes.clone()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._frames = state_dict["frames"]
        self._episodes = state_dict["episodes"].to(self._episodes.device) + 1
        self._current = None

    def _drop_episodes(self) -> None:
        if self._current is not None:
            self._current, self._episodes = None, self._episodes + 1

    def shutdown(self, timeout: float | None = None, close_env: bool = True) -> None:
        if close_env and not self.env.is_closed:
            self.env.close()


def env_steps(batch: TensorDictBase) -> int:
    """The rows of `batch` that are transitions."""
    return batch.numel() - (int(batch.get(keys.IDLE).sum()) if keys.IDLE in batch else 0)


class _Storage:
    """`[envs, steps]` rows, shaped like the first one."""

    def __init__(self, row: TensorDictBase, steps: int) -> None:
        self.data = row.unsqueeze(1).expand(len(row), steps).clone().refine_names(None, "time")
        self._keys: list[NestedKey] = list(self.data.keys(include_nested=True, leaves_only=True))
        self._columns = list(
            zip(*(self.data.get(key).unbind(1) for key in self._keys), strict=True)
        )

    def write(self, t: int, row: TensorDictBase) -> None:
        torch._foreach_copy_(self._columns[t], [row[key] for key in self._keys])
