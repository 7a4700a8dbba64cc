"""The one open simulator of a process, and what it shows just before it resets an env."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tdmarl._utils import own_copy, tree_map_only

Seen = tuple[Mapping[str, Any], Any]  # the observations by agent, and the global state or `None`


class Simulator:
    """The open simulator. The envs that `make_env` gives for it take turns, and the last closes it.

    Attributes:
        users: those of them that are open.
        player: the one whose episodes are under way.
        last: what the simulator showed just before the resets of its latest step.
    """

    open: "Simulator | None" = None

    def __init__(self, env: Any, origin: object, env_kwargs: Mapping[str, Any]) -> None:
        self.env, self.raw, self.origin = env, getattr(env, "unwrapped", env), origin
        self.env_kwargs = own_copy(env_kwargs)
        self.users: set[int] = set()
        self.player: int | None = None
        self.last: Seen | None = None
        cfg = getattr(self.raw, "cfg", None)
        # A negative size stands for all observations end to end, which critics read anyway.
        is_joined = isinstance(size := getattr(cfg, "state_space", None), int) and size < 0
        self.state_space = None if is_joined else getattr(self.raw, "state_space", None)
        self._gives_last = hasattr(cfg, "compute_final_obs")
        if cfg is not None and self._gives_last:
            cfg.compute_final_obs = True
        self.shows_last = all(hasattr(self.raw, x) for x in ("_reset_idx", "_get_observations"))
        self._is_stepping = False
        if self.shows_last:
            self.raw._reset_idx = functools.partial(self._reset_idx, self.raw._reset_idx)

    def _reset_idx(self, reset: Callable[[Any], None], envs: Any) -> None:
        if self._is_stepping and self.last is None:
            final = self._final(self.raw.extras) if self._gives_last else None
            self.last = self.seen(final or self.raw._get_observations())
        reset(envs)

    def _final(self, extras: Mapping[str, Any]) -> dict[str, Any] | None:
        found = {x: extras.get(x, {}).get("final_obs") for x in self.raw.possible_agents}
        return None if any(x is None for x in found.values()) else found

    def seen(self, observations: Mapping[str, Any]) -> Seen:
        state = None if self.state_space is None else self.raw.state()
        return tree_map_only(Tensor, torch.clone, (dict(observations), state))

    def step(self, actions: Mapping[str, Any]) -> tuple[Any, ...]:
        self.last, self._is_stepping = None, True
        try:
            observations, *rest, extras = self.env.step(actions)
        finally:
            self._is_stepping = False
        seen = self.seen(observations)
        if not self.shows_last and (final := self._final(extras)) is not None:
            self.last = final, None
        return seen, *rest, extras
