"""Gymnasium vector envs, each env a team of one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate
from tensordict import TensorDictBase

from tdmarl import keys
from tdmarl._utils import own_copy
from tdmarl.envs._base import Group, LegalRandomActions, set_attribute
from tdmarl.envs._host import arrays as convert
from tdmarl.envs._host import masks
from tdmarl.envs._host.base import Arrays, HostEnv
from tdmarl.envs._host.padding import needs_padding, padded
from tdmarl.envs._options import EnvOptions
from tdmarl.envs._spaces import assemble
from tdmarl.errors import UsageError

GROUP = "agents"


class VectorAdapter(HostEnv):
    """Gives real transitions and true last observations in every autoreset mode.

    Where an env can only reset during the next step of the whole batch, that step's row is
    marked `idle` and has no agent in it.
    """

    def __init__(self, env: VectorEnv, start: Any, group: Group, options: EnvOptions) -> None:
        inner = env.unwrapped
        # Envs of one class share their metadata, so the attribute is the one to trust.
        named = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        mode = AutoresetMode(getattr(env, "autoreset_mode", named))
        # Without shared memory, a worker whose episode has ended resets at its next step, even if
        # it has been reset since.
        self._resets_again = (
            mode == AutoresetMode.NEXT_STEP
            and isinstance(inner, AsyncVectorEnv)
            and not inner.shared_memory
        )
        # Other classes, and some wrappers, ignore or refuse a `reset_mask`.
        is_plain = type(env) in (SyncVectorEnv, AsyncVectorEnv) and not self._resets_again
        takes_mask = mode == AutoresetMode.DISABLED or is_plain
        idles = mode == AutoresetMode.NEXT_STEP and not takes_mask
        flags = (keys.IDLE,) if idles else ()
        super().__init__({GROUP: group}, env.num_envs, options.device, root_flags=flags)
        self.raw_env, self.needs_render_mode = env, env.render_mode != "rgb_array"
        self._mode, self._takes_mask, self._idles = mode, takes_mask, idles
        self._start: Any = start  # the outputs of a reset that has happened already
        self._unused = np.ones(env.num_envs, bool)  # the envs that it holds for
        self._seed: int | None = None
        self._first_seed = options.seed
        self._latest, self._is_due = {}, np.zeros(env.num_envs, bool)  # to reset at its next step
        reading, self._weights = options.reading, options.reading.reward_weights
        seen = env.single_observation_space
        self._pad = padded(seen, reading).convert if needs_padding(reading) else None
        self._reading = reading

    def render(self) -> Any:
        """What the first env renders."""
        return (self.raw_env.render() or [None])[0]

    def _set_parameter(self, name: str, value: Any) -> None:
        env = self.raw_env.unwrapped
        if isinstance(env, SyncVectorEnv | AsyncVectorEnv) and all(
            env.call("has_wrapper_attr", name)
        ):
            env.set_attr(name, [own_copy({name: value})[name] for _ in range(env.num_envs)])
        else:
            set_attribute([env], name, value)
        if not self._latest and self._unused.all():  # the first episodes had the old value
            self._set_seed(self._first_seed)

    def _set_seed(self, seed: int | None) -> None:
        self._seed = seed
        self._unused[:] = False

    def _restart(self, envs: np.ndarray) -> TensorDictBase:
        envs = envs if self._latest else np.ones_like(envs)
        idle, options = np.zeros_like(envs), self._take_reset_options()
        if options is not None and not self._latest and self._unused.all():
            self._seed = self._first_seed
        if options is not None or (envs & ~self._unused).any():
            given = {} if options is None else {"options": own_copy(options)}
            if envs.all():
                self._start, self._seed = self.raw_env.reset(seed=self._seed, **given), None
                idle = self._is_due & self._resets_again
            elif self._idles and not given and not (envs & ~self._latest[keys.DONE,][:, 0]).any():
                idle = envs
            elif self._takes_mask:
                self._start = self.raw_env.reset(
                    options={**own_copy(options or {}), "reset_mask": envs.copy()}
                )
            else:
                raise UsageError(
                    "this vector env can't reset single envs before their episodes end; reset "
                    "all of them, or use a SyncVectorEnv"
                )
        self._unused &= ~envs
        no = np.zeros_like(envs)
        observations, infos = self._split(*self._start)
        arrays = self._arrays(observations, infos, envs & ~idle, no, no, idle)
        return self._rows_of(self._merged(arrays, envs))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        parts = {
            path: values[:, 0] for path, values in self._read_actions(tensordict)[GROUP].items()
        }
        observation, reward, terminated, truncated, info = self.raw_env.step(
            assemble(self.layouts[GROUP].action_space, parts)
        )
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        observations, infos = self._split(observation, info)
        self._is_due = terminated | truncated
        if self._mode == AutoresetMode.SAME_STEP:
            self._start, self._unused = (observation, info), terminated | truncated
            for i in np.flatnonzero(self._unused):
                observations[i] = info["final_obs"][i]
                infos[i] = infos[i].get("final_info", {})
        no = np.zeros_like(terminated)
        was_idle = self._latest[keys.IDLE,][:, 0] if self._idles else no
        arrays = self._arrays(observations, infos, was_idle, terminated, truncated, no)
        rewards = convert.rewards(reward, self._weights, "env {}".format)
        arrays[GROUP, keys.REWARD] = np.where(was_idle[:, None], 0, rewards)[:, None]
        return self._rows_of(self._merged(arrays, ~no))

    def _split(self, observation: Any, info: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
        return list(iterate(self.raw_env.observation_space, observation)), infos_of(
            info, self.raw_env.num_envs
        )

    def _arrays(
        self,
        observations: list[Any],
        infos: list[Any],
        is_init: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
        idle: np.ndarray,
    ) -> Arrays:
        group, done = self.layouts[GROUP], terminated | truncated
        acts = ~idle & ~done
        observations = list(map(self._pad, observations)) if self._pad else observations

        def who(i: int) -> str:
            return f"env {i}"

        entries = {
            **{
                (keys.OBSERVATION, *x.key): convert.stack(x, observations, who)
                for x in group.observation
            },
            **{(keys.INFO, *p): convert.info_entry(group, p, infos, who) for p in group.info},
            (keys.ALIVE,): ~idle,
            (keys.MASK,): acts.copy(),
            (keys.IS_INIT,): is_init[:, None].copy(),
            (keys.TERMINATED,): terminated[:, None].copy(),
            (keys.TRUNCATED,): truncated[:, None].copy(),
        }
        if group.action_mask is None:
            masks.is_given(group, infos, self._reading)  # which refuses one
        else:
            entries |= masks.action_masks(group, observations, infos, acts.tolist(), who)
        for array in entries.values():
            array[idle] = 0
        root = {keys.DONE: done, keys.TERMINATED: terminated, keys.TRUNCATED: truncated}
        if self._idles:
            root[keys.IDLE] = idle
        return {
            **{(key,): flag[:, None].copy() for key, flag in root.items()},
            **{(GROUP, *key): array[:, None] for key, array in entries.items()},
        }

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.raw_env.close()
        super().close(raise_if_closed=raise_if_closed)


class MaskedVectorAdapter(LegalRandomActions, VectorAdapter):
    pass


def infos_of(info: Mapping[str, Any], num_envs: int) -> list[dict[str, Any]]:
    """Each env's own info. In a vector env's, `_key` says which envs have `key`."""
    infos: list[dict[str, Any]] = [{} for _ in range(num_envs)]
    for key, values in info.items():
        if key.startswith("_") and key[1:] in info:
            continue
        if isinstance(values, Mapping):
            values = infos_of(values, num_envs)
        elif np.shape(values)[:1] != (num_envs,):
            continue
        for i in np.flatnonzero(info.get(f"_{key}", np.ones(num_envs))):
            infos[i][key] = values[i]
    return infos
