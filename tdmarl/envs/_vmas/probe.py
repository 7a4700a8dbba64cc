"""Finding out, at start-up, how a scenario's start states can be drawn ahead of their use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from vmas.simulator.environment import Environment

from tdmarl._utils import TorchDispatchMode, storage_of, tree_leaves
from tdmarl.envs._positions import common_start
from tdmarl.envs._stream import RandomStream
from tdmarl.envs._vmas.outside import Path
from tdmarl.envs._vmas.snapshot import Snapshot
from tdmarl.envs._vmas.unseeded import unseeded

# A prime that is unlikely to be the size of anything else, so it marks the env dimension.
_ENVS = 23
_TRIALS = 8  # a value that is drawn anew may come out the same a few times
_OVERWRITES = "fill_", "zero_", "copy_", "uniform_", "normal_"


@dataclass(frozen=True)
class Findings:
    """What a scenario's resets do. The defaults are safe for any scenario.

    A value is shared unless it is a tensor with a row per env.

    Attributes:
        for_some: the rows that a full reset draws can be used when some envs end.
        for_all: they can be used when all envs end, as a full reset changes no shared value.
        hidden: the scenario keeps state outside itself and its world.
        shared: the tensors that have no row per env, whatever the size of their first dimension.
        harmless: the names of shared values whose change by `reset_at` can be undone.
        inputs: the tensors whose contents a reset depends on.
    """

    for_some: bool = False
    for_all: bool = False
    hidden: bool = False
    shared: frozenset[Path] = frozenset()
    harmless: frozenset[str] = frozenset()
    inputs: frozenset[Path] = frozenset()

    def can_undo(self, changes: list[Path]) -> bool:
        return self.harmless.issuperset(map(_name, changes))

    def rows_of(self, written: Mapping[Path, bool], now: Snapshot, envs: int) -> dict[Path, Tensor]:
        """The `written` tensors that have a row per env."""
        tensors = {path: now.tensors[path] for path in written if path not in self.shared}
        return {path: x for path, x in tensors.items() if x.ndim and x.shape[0] == envs}


def probe(env: Environment, build: Callable[[int], Environment] | None) -> Findings:
    """Try the resets on small copies of `env`, which `build(num_envs)` makes.

    Without copies they are tried on `env` itself, which shows less. It is left as it was.
    """
    stream, before = RandomStream(env.device, 0), Snapshot(env).with_backup()
    try:
        with stream.borrowed():
            stream.seed_globals(0)
            many = _played(env if build is None else build(_ENVS))
            alike = build is not None and _resets_are_alike(_played(build(1)), stream)
            return _try_resets(many, stream, alike)
    except Exception:  # a scenario may be written for one batch size, for instance
        before.restore()
        return Findings() if build is None else probe(env, None)
    finally:
        before.restore()


def _played(env: Environment) -> Environment:
    """Move to the middle of an episode, so that a reset has something to undo."""
    for _ in range(2):
        random_step(env)
    return env


def random_step(env: Environment) -> None:
    unseeded("step")(env, [unseeded("get_random_action")(env, agent) for agent in env.agents])


def _resets_are_alike(env: Environment, stream: RandomStream) -> bool:
    """Whether `reset_at` and a full reset draw the same start, given one env and one seed."""
    before, results = Snapshot(env).with_backup(), []
    for method, arguments in (("reset_at", (0,)), ("reset", ())):
        stream.seed_globals(1)
        unseeded(method)(env, *arguments)
        results.append(before.again().with_backup())
        before.restore()
    single, full = results
    return not single.changes(full) and all(
        map(_close, single.copies().values(), full.copies().values())
    )


def _try_resets(env: Environment, stream: RandomStream, alike: bool) -> Findings:
    before = Snapshot(env).with_backup()
    shared = frozenset(p for p, x in before.tensors.items() if x.shape[:1] != (env.num_envs,))
    findings, outside = Findings(shared=shared), before.outside.comparable()
    seen, old, changes = _observe(env, before, stream), before.copies(), list[Path]()
    watcher = _Watcher(before)
    for _ in range(1 if alike else _TRIALS):
        with watcher:
            unseeded("reset")(env)
        after = before.again()
        if before.wrote_outside() or before.outside.comparable() != outside:
            return replace(findings, hidden=True)
        written = shared.intersection(before.written(after))
        changes = before.changes(after) + [
            p for p in written if not _close(old[p], after.tensors[p])
        ]
        if changes:
            break
    before.restore()
    if not all(map(_close, seen, _observe(env, before, stream))):
        return replace(findings, hidden=True)
    if env.num_envs > 1:
        findings = replace(findings, harmless=_harmless(env, before, stream))
    for_some = alike and findings.can_undo(changes)
    return replace(
        findings, for_some=for_some, for_all=not changes, inputs=frozenset(watcher.inputs)
    )


def _harmless(env: Environment, before: Snapshot, stream: RandomStream) -> frozenset[str]:
    """The Python values that `reset_at` draws anew for the whole batch, such as a noisy mass.

    The result is empty if they depend on the env's index, count the resets, or show in what the
    agents see or earn at their start.
    """

    def reset_at(index: int) -> Snapshot:
        stream.seed_globals(3)
        unseeded("reset_at")(env, index, return_observations=False)
        return before.again()

    first = reset_at(0)
    before.restore()
    if not (changes := before.changes(first)) or first.tensors.keys() != before.tensors.keys():
        return frozenset()
    second, repeated = reset_at(1), reset_at(1).with_backup()
    kept = _observe(env, repeated, stream)
    before.restore()
    before.put(repeated.copies())
    undone = _observe(env, before, stream)
    holds = first.values == second.values == repeated.values and all(map(_close, kept, undone))
    return frozenset(map(_name, changes) if holds else ())


def _name(path: Path) -> str:
    """The attribute that holds a value, whichever entity has it."""
    return next(step for step in reversed(path) if isinstance(step, str))


def _observe(env: Environment, state: Snapshot, stream: RandomStream) -> list[Tensor]:
    """What the agents see and earn now. Afterwards the env is in `state`."""
    stream.seed_globals(2)
    outputs = unseeded("get_from_scenario")(env, True, True, False, True)
    state.restore()
    return tree_leaves(outputs)


def _close(a: Tensor, b: Tensor) -> bool:
    a, b = a.double().flatten(), b.double().flatten()
    return a.shape == b.shape and torch.allclose(a, b, atol=1e-5, equal_nan=True)


class _Watcher(TorchDispatchMode):
    """Notes which of the state's tensors are read before they are overwritten."""

    def __init__(self, state: Snapshot) -> None:
        super().__init__()
        self.inputs: set[Path] = set()
        self._unread: dict[int, list[Path]] = {}
        for path, tensor in state.tensors.items():
            self._unread.setdefault(storage_of(tensor), []).append(path)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = func.overloadpacket.__name__
        read = [arg for arg in tree_leaves((args, kwargs)) if isinstance(arg, Tensor)]
        if func.is_view:
            read = []
        elif name.endswith("_like") or name.startswith("new_"):
            read = read[1:]
        elif name in _OVERWRITES and read[0].nbytes == read[0].untyped_storage().nbytes():
            self._note(read[1:])
            self._unread.pop(storage_of(read[0]), None)  # its old contents are gone
        self._note(read)
        return func(*args, **(kwargs or {}))

    def _note(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self.inputs.update(self._unread.pop(storage_of(tensor), ()))


def position_start(env: Environment) -> int | None:
    """Where the agents see their own position. They are moved at random, and then put back."""
    before = Snapshot(env).with_backup()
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
