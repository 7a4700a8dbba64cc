"""What runs in one worker: some of the envs, and a copy of the policy."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from tensordict import TensorDictBase
from torchrl.checkpoint import GlobalRNGState
from torchrl.envs import EnvBase

from tdmarl import keys
from tdmarl._utils import derived_seed, env_state, seed_everything
from tdmarl.collectors._base import Round, tell_curricula
from tdmarl.collectors._budget import Budget
from tdmarl.collectors._collector import Collector
from tdmarl.transforms import normalizers


class Fragment(NamedTuple):
    """A worker's rows, their counts, and what each normaliser of its env has learnt from them."""

    rows: TensorDictBase
    counts: Round
    statistics: list[Any]
    env_state: dict[str, Any]
    attributes: dict[str, Any]


def layout(env: EnvBase) -> set[tuple[str, tuple[int, ...]]]:
    """Without the raw entries, which an env only gets with a policy that needs them."""
    entries = env.observation_spec.items(True, True)
    return {(str(key), tuple(x.shape[1:])) for key, x in entries if key[1:2] != (keys.RAW,)}


class Worker:
    def __init__(self, create_env: Callable[..., EnvBase], envs: int, seed: int) -> None:
        seed_everything(derived_seed(seed, "policy"))
        self._env = create_env(num_envs=envs, seed=seed)

    def describe(self) -> tuple[int, set[Any]]:
        return self._env.batch_size[0], layout(self._env)

    def prepare(self, policy: Any, budget: Budget, options: dict[str, Any]) -> None:
        self._collector = Collector(self._env, policy, budget=budget, **options)

    def play(self, weights: bytes | None, steps: int | None) -> Fragment:
        """A part of a batch that all workers fill together."""
        collector = self._start(weights)
        return self._fragment(collector._play(steps))

    def collect(self, weights: bytes) -> Fragment:
        """A whole batch."""
        collector = self._start(weights)
        for quota in collector.quotas:  # the learner counts for the groups that wait
            quota.empty()
        collector._fill()
        return self._fragment(Round(0, {}))

    def _start(self, weights: bytes | None) -> Collector:
        if weights is not None:
            policy, statistics, changes, run = pickle.loads(weights)
            self._collector._changes.apply(changes, only_new=True)
            tell_curricula(self._env, *run)
            if policy:
                self._collector.policy.load_state_dict(policy)  # type: ignore[attr-defined]
            for normalizer, state in zip(normalizers(self._env), statistics, strict=True):
                normalizer.set_extra_state(state)
        for normalizer in normalizers(self._env):
            normalizer.start_report()
        self._collector._start_batch()
        return self._collector

    def _fragment(self, counts: Round) -> Fragment:
        news = [normalizer.unreported for normalizer in normalizers(self._env)]
        (changes := self._collector._changes).after_batch()
        rows = self._collector._rows()
        return Fragment(rows, counts, news, env_state(self._env), changes.own_state())

    def set_seed(self, seed: int) -> None:
        seed_everything(derived_seed(seed, "policy"))
        self._collector.set_seed(seed)

    def state_dict(self) -> dict[str, Any]:
        return {"collector": self._collector.state_dict(), "random": GlobalRNGState().state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Returns whether its episodes go on."""
        self._collector.load_state_dict(state["collector"])
        GlobalRNGState().load_state_dict(state["random"])
        return not self._collector.restarted

    def close(self) -> None:
        self._env.close(raise_if_closed=False)
