"""Host envs in worker processes, which write their rows to shared memory."""

import contextlib
import dataclasses
import functools
import pickle
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from tdmarl import keys
from tdmarl._remote import Process
from tdmarl._utils import close, closed_on_error, derived_seed, or_random, seed_everything
from tdmarl.envs._base import LegalRandomActions
from tdmarl.envs._host.adapter import SerialAdapter, started
from tdmarl.envs._host.base import Actions, Arrays, HostEnv
from tdmarl.envs._host.drivers import Agent, Driver, Frame
from tdmarl.envs._host.layout import Layout, state_space
from tdmarl.envs._options import EnvOptions


class ParallelAdapter(HostEnv):
    """Each worker has a `SerialAdapter` for a run of the envs."""

    def __init__(self, workers: dict[Process, slice], layout: Layout, options: EnvOptions) -> None:
        self._workers = workers
        state, self.needs_render_mode = self._ask_all("adapt", lambda _: [layout])[0]
        super().__init__(layout.groups, options.num_envs, options.device, state=state)
        specs = self.full_observation_spec, self.full_reward_spec, self.full_done_spec
        shared = {
            (key,) if isinstance(key, str) else key: leaf.zero().cpu().share_memory_()
            for spec in specs
            for key, leaf in spec.items(True, True)
        }
        self._ask_all("attach", lambda _: [bytes(ForkingPickler.dumps(shared))])
        self._shared = {key: tensor.numpy() for key, tensor in shared.items()}
        self._latest, self.assumed, self.position_start = {}, layout.assumed, layout.position_start

    def _ask_all(
        self, method: str, arguments: Callable[[slice], list[Any]], envs: np.ndarray | None = None
    ) -> list[Any]:
        """Ask the workers that have one of `envs`. After an error, the env is closed."""
        asked = [w for w, own in self._workers.items() if envs is None or envs[own].any()]
        try:
            for worker in asked:
                worker.ask(method, *arguments(self._workers[worker]))
            return [worker.answer() for worker in asked]
        except BaseException:
            self._stop()
            raise

    def agent_ids(self, env: int) -> dict[str, list[Agent | None]]:
        """Who is in each slot of env number `env`, in its latest row."""
        chosen = np.arange(self.batch_size[0]) == env
        return self._ask_all("agent_ids", lambda own: [env - own.start], chosen)[0]

    def render(self) -> Any:
        """What the first env renders."""
        return next(iter(self._workers)).call("render")

    def _set_parameter(self, name: str, value: Any) -> None:
        self._ask_all("set_parameter", lambda _: [name, value])

    def _set_seed(self, seed: int | None) -> None:
        self._ask_all("set_seed", lambda own: [None if seed is None else seed + own.start])

    def _restart(self, envs: np.ndarray) -> TensorDictBase:
        envs = envs if self._latest else np.ones_like(envs)
        options = self._take_reset_options()
        self._ask_all("restart", lambda own: [envs[own], options], envs)
        return self._rows_of(self._read(with_reward=False))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        values, envs = self._read_actions(tensordict), self._stepping(tensordict)

        def arguments(own: slice) -> list[Any]:
            actions = {
                g: {path: x[own] for path, x in parts.items()} for g, parts in values.items()
            }
            return [actions, envs[own]]

        self._ask_all("step", arguments)
        return self._rows_of(self._read(with_reward=True))

    def _read(self, *, with_reward: bool) -> Arrays:
        wanted = (key for key in self._shared if with_reward or key[1:] != (keys.REWARD,))
        self._latest = {key: self._shared[key].copy() for key in wanted}
        return self._latest

    def _stop(self) -> None:
        for worker in self._workers:
            worker.stop()

    def close(self, *, raise_if_closed: bool = True) -> None:
        self._stop()
        super().close(raise_if_closed=raise_if_closed)


class MaskedParallelAdapter(LegalRandomActions, ParallelAdapter):
    pass


def in_workers(build: Callable[[], Driver], options: EnvOptions) -> ParallelAdapter:
    """The layout comes from the first episodes of all envs, as it does in one process."""
    parts = np.array_split(np.arange(options.num_envs), options.workers)
    threads, seed = max(1, torch.get_num_threads() // len(parts)), or_random(options.seed)
    with contextlib.ExitStack() as stack:
        workers = {}
        for number, part in enumerate(parts):
            worker = Process(f"env worker {number}", threads)
            stack.callback(worker.stop)
            workers[worker] = own = slice(int(part[0]), int(part[-1]) + 1)
            worker.ask(_Worker, build, own, options, derived_seed(seed, number))
        drivers, starts = zip(*(pair for w in workers for pair in _firsts(w)), strict=True)
        layout = Layout(drivers, starts, options)
        kind = MaskedParallelAdapter if layout.gives_masks else ParallelAdapter
        env = kind(workers, layout, options)
        stack.pop_all()
    return env


def _firsts(worker: Process) -> Iterator[tuple[Any, Frame]]:
    worker.answer()
    for number, (plural, start) in enumerate(worker.call("starts")):
        yield _Proxy(functools.partial(worker.call, "ask_driver", number), plural), start


class _Proxy:
    """As much of a worker's driver as a layout asks about."""

    def __init__(self, call: Callable[..., Any], plural: bool) -> None:
        self.roster = functools.partial(call, "roster")
        self.spaces, self.plural = functools.partial(call, "spaces"), plural
        self.entries = functools.partial(call, "entries")
        self.assumed = functools.partial(call, "assumed")
        self.positions = functools.partial(call, "positions")
        self.position_start = lambda _: call("position_start")


class _Worker:
    def __init__(self, build: Callable[[], Driver], own: slice, options: EnvOptions, seed: int):
        seed_everything(seed)
        self._own, self._options = own, options
        self._drivers: list[Driver] = []
        with closed_on_error(self):
            self._drivers += (build() for _ in range(own.start, own.stop))
            first_seed = None if options.seed is None else options.seed + own.start
            self._starts = started(self._drivers, first_seed, options)

    def close(self) -> None:
        for driver in self._drivers:
            close(driver.env)

    def starts(self) -> list[tuple[bool, Frame]]:
        """Only what a layout reads of them."""
        return [
            (driver.plural, Frame(list(start.living), None, {}, start.infos, {}, {}, {}))
            for driver, start in zip(self._drivers, self._starts, strict=True)
        ]

    def ask_driver(self, number: int, method: str, *arguments: Any) -> Any:
        arguments = (self._starts[number],) if method == "position_start" else arguments
        return getattr(self._drivers[number], method)(*arguments)

    def adapt(self, layout: Layout) -> tuple[Any, bool]:
        options = dataclasses.replace(self._options, device=torch.device("cpu"))
        self._env = SerialAdapter(self._drivers, self._starts, layout, options, self._own.start)
        self.agent_ids, self.render = self._env.agent_ids, self._env.render
        self.set_seed, self.set_parameter = self._env._set_seed, self._env._set_parameter
        state = state_space(self._drivers[0]) if options.with_state else None
        return state, self._env.needs_render_mode

    def attach(self, shared: bytes) -> None:
        self._shared = {key: x.numpy()[self._own] for key, x in pickle.loads(shared).items()}

    def restart(self, envs: np.ndarray, options: Any) -> None:
        self._write(self._env._restarted(envs, options))

    def step(self, actions: Actions, envs: np.ndarray) -> None:
        self._write(self._env._stepped(actions, envs))

    def _write(self, arrays: Arrays) -> None:
        for key, array in arrays.items():
            self._shared[key][...] = array
