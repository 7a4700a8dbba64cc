"""Showing that a scenario's full reset can stand in for resets of single envs.

The checks run on small copies of the scenario, never on the env that the user steps.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vmas.simulator.environment import Environment

from tdmarl._utils import TorchDispatchMode, tree_leaves
from tdmarl.envs._positions import common_start
from tdmarl.envs._vmas.outside import Outside
from tdmarl.envs._vmas.snapshot import Path, Snapshot, describe
from tdmarl.envs._vmas.stream import RandomStream, unseeded

# A prime that is unlikely to be the size of anything else, so it marks the env dimension.
_ENVS = 23
HIDDEN_STATE = "it keeps state outside its scenario and world"


@dataclass(frozen=True)
class Findings:
    """What a scenario's reset does.

    Attributes:
        obstacle: why resets can't be batched; `None` if they can.
        per_env: the tensors that have one row per env.
        constants: the other tensors that a reset writes, always with the same contents.
        inputs: the tensors whose contents a reset depends on.
    """

    obstacle: str | None
    per_env: frozenset[Path] = field(default_factory=frozenset)
    constants: frozenset[Path] = field(default_factory=frozenset)
    inputs: frozenset[Path] = field(default_factory=frozenset)


def probe(env: Environment, build: Callable[[int], Environment]) -> Findings:
    """`build(num_envs)` makes a new copy of `env`. What the copies share with it is put back."""
    stream, outside = RandomStream(env.device, 0), Outside(Snapshot(env))
    try:
        findings = _watch_full_reset(_played(build, _ENVS, stream), stream)
        obstacle = findings.obstacle or _compare_resets(_played(build, 1, stream), stream)
    except Exception as error:  # a scenario may be written for one batch size, for instance
        return Findings(f"a trial on a small batch raised {error!r}")
    finally:
        outside.restore()
    return Findings(obstacle, findings.per_env, findings.constants, findings.inputs)


def _played(build: Callable[[int], Environment], envs: int, stream: RandomStream) -> Environment:
    """An env in mid-episode, so that a reset has something to undo."""
    with stream.active():
        env = build(envs)
        for _ in range(2):
            random_step(env)
    return env


def random_step(env: Environment) -> None:
    unseeded("step")(env, [unseeded("get_random_action")(env, agent) for agent in env.agents])


def _watch_full_reset(env: Environment, stream: RandomStream) -> Findings:
    before = Snapshot(env, restorable=True)
    per_env = frozenset(p for p, t in before.tensors.items() if t.shape[:1] == (_ENVS,))
    seen = _observe(env, before, stream)
    outside = Outside(before)
    with stream.active():
        others = _other_generators()
        with _Watcher(before) as watcher:
            unseeded("reset")(env)
        shared_draw = watcher.shared_draw or _other_generators() != others
    after = Snapshot(env)
    if outside.has_changed():
        return Findings(HIDDEN_STATE, per_env)
    if shared_draw:
        return Findings("its reset makes one random draw for all envs", per_env)
    if (path := before.other_change(after)) is not None:
        return Findings(shared(path), per_env)
    constants = frozenset(before.written(after)) - per_env
    for path in constants:
        if not _close(before.copies[path], after.tensors[path]):
            return Findings(shared(path), per_env)
    before.restore()
    if not all(map(_close, seen, _observe(env, before, stream))):
        return Findings(HIDDEN_STATE, per_env)
    return Findings(None, per_env, constants, frozenset(watcher.inputs))


def _compare_resets(env: Environment, stream: RandomStream) -> str | None:
    """With one env and one seed, both kinds of reset must draw the same start."""
    before = Snapshot(env, restorable=True)
    results = []
    for method, arguments in (("reset_at", (0,)), ("reset", ())):
        stream.seed(1)
        with stream.active():
            unseeded(method)(env, *arguments)
        results.append(Snapshot(env, restorable=True))
        before.restore()
    single, full = results
    path = single.other_change(full) or next(
        (p for p, tensor in single.copies.items() if not _close(tensor, full.copies[p])), None
    )
    if path is None:
        return None
    return f"resetting one env and resetting all give different {describe(path)}"


def shared(path: Path) -> str:
    return f"its reset changes {describe(path)}, which isn't a tensor with a row per env"


def _observe(env: Environment, state: Snapshot, stream: RandomStream) -> list[Tensor]:
    """What the agents see and earn in `state`, which is left as it is."""
    stream.seed(2)
    with stream.active():
        outputs = unseeded("get_from_scenario")(env, True, True, False, True)
    state.restore()
    return tree_leaves(outputs)


def _other_generators() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return numpy_state[1].tobytes(), numpy_state[2:], random.getstate()


def _close(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a.double(), b.double(), atol=1e-5, equal_nan=True)


class _Watcher(TorchDispatchMode):
    """Notes which of the state's tensors are read, and whether every draw is made per env."""

    def __init__(self, state: Snapshot) -> None:
        super().__init__()
        self.shared_draw = False
        self.inputs: set[Path] = set()
        self._unread: dict[int, list[Path]] = {}
        for path, tensor in state.tensors.items():
            self._unread.setdefault(tensor.untyped_storage().data_ptr(), []).append(path)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = func.overloadpacket.__name__
        read = [arg for arg in tree_leaves((args, kwargs)) if isinstance(arg, Tensor)]
        if func.is_view:
            read = []
        elif name.endswith("_like") or name.startswith("new_"):
            read = read[1:]
        elif name in ("fill_", "zero_", "copy_", "uniform_", "normal_"):
            target, storage = read[0], read[0].untyped_storage()
            if target.nbytes == storage.nbytes():
                self._note(read[1:])
                self._unread.pop(storage.data_ptr(), None)  # its old contents are gone
        self._note(read)
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in func.tags:
            certain = name == "uniform_" and len(args) == 3 and args[1] == args[2]
            per_env = name != "randperm" and tree_leaves(result)[0].numel() % _ENVS == 0
            self.shared_draw |= not (per_env or certain)
        return result

    def _note(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self.inputs.update(self._unread.pop(tensor.untyped_storage().data_ptr(), ()))


def position_start(env: Environment) -> int | None:
    """Where the agents see their own position. They are moved at random, and then put back."""
    outside = Outside(before := Snapshot(env, restorable=True))
    try:
        for agent in env.agents:
            agent.state.pos = 0.1 + 0.5 * torch.rand_like(agent.state.pos)
        views = [(env.scenario.observation(agent), agent.state.pos) for agent in env.agents]
        return common_start(
            (seen[0].tolist() if isinstance(seen, Tensor) else None, position[0].tolist())
            for seen, position in views
        )
    finally:
        before.restore()
        outside.restore()
