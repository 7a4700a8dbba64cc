"""A trial on random data, which finds what transforms need in order to run within a policy.

It also shows that they then give what they give in an env.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, Transform

from tdmarl import keys
from tdmarl._utils import (
    buffers_of,
    innermost,
    own_randomness,
    transforms_of,
    tree_flatten,
    version_of,
)
from tdmarl.errors import UsageError
from tdmarl.masks import flag, groups_in
from tdmarl.transforms._chain import FLAGS, Chain, Key, Plan, State, full_keys
from tdmarl.transforms._raw import changes_actions
from tdmarl.transforms._stand_in import Layout

_STEPS, _ENVS, _OTHER_ENVS = 5, 7, 5


class _Step(NamedTuple):
    raw: TensorDictBase
    seen: TensorDictBase  # with the action
    taken: TensorDictBase  # the row that the env got


class Trial:
    """Finds a small plan by which `transforms` give the entries of groups named in `wanted`.

    Attributes:
        chain: runs the transforms by that plan.
    """

    def __init__(
        self, layout: Layout, transforms: Sequence[Transform], wanted: Collection[str]
    ) -> None:
        self._layout, self._transforms, self._wanted = layout, transforms, wanted
        self.chain = Chain(layout, transforms)
        with own_randomness(0), torch.no_grad(), torch.autocast("cpu", enabled=False):
            self._learn()

    def _learn(self) -> None:
        """Start with all that the transforms might need, and drop what they do without."""
        steps, env, writers = self._played(_ENVS, 0)
        self._is_random = not _same_play(steps, self._played(_ENVS, 1)[0])
        self._steps, self._example = steps, full_keys(steps[0].taken)
        attributes = _attributes_by_env(env, self._played(_OTHER_ENVS, 0)[1])
        self._example |= {
            (*place, i): x
            for place, value in _attributes(env).items()
            for i, x in enumerate(tree_flatten(value)[0])
        }
        inputs = [key for key in full_keys(steps[0].raw) if len(key) != 2 or key[1] not in FLAGS]
        everything = range(len(self._transforms))
        plan = Plan(everything, inputs, list(full_keys(steps[0].taken)), attributes, True)
        if fault := self._fault(plan):
            names = ", ".join(type(self._transforms[i]).__name__ for i in sorted(writers))
            raise UsageError(
                f"the transforms {names} can't run within a policy, as {fault}; keep what they "
                "know of an episode in tensors whose first dimension is the envs"
            )
        for number in (number for number in everything if number not in writers):
            kept = {place: x for place, x in plan.attributes.items() if place[0] != number}
            plan = self._better(plan, used=[i for i in plan.used if i != number], attributes=kept)
        plan = self._better(plan, previous=[])
        for name in ("previous", "inputs"):
            for key in getattr(plan, name):
                plan = self._better(plan, **{name: [x for x in getattr(plan, name) if x != key]})
        if not (plan.previous or plan.attributes):
            plan = self._better(plan, resets=False)
        self.chain.adopt(plan, self._example)

    def _better(self, plan: Plan, **changes: Any) -> Plan:
        return plan if self._fault(other := dataclasses.replace(plan, **changes)) else other

    def _played(self, envs: int, seed: int) -> tuple[list[_Step], EnvBase, set[int]]:
        """Some steps in an env, and the transforms that wrote a wanted entry or change actions.

        The env's data and the actions are always the same. `seed` is for the transforms' own draws.
        """
        env = self._layout.under(self._transforms, envs)
        base, parts, steps = innermost(env), transforms_of(env), []
        writers = {number for number, part in enumerate(parts) if changes_actions(part)}
        for number, part in enumerate(parts):
            for name in ("_step", "_reset"):
                note = functools.partial(writers.add, number)
                vars(part)[name] = functools.partial(self._watch, getattr(part, name), note, seed)
        torch.default_generator.manual_seed(0)
        row, raw = env.reset(), base.given[-1]
        for _ in range(_STEPS):
            seen = row.update(env.full_action_spec.rand()).clone()
            stepped, row = env.step_and_maybe_reset(row)
            steps.append(_Step(raw, seen, base.taken[-1]))
            done = flag(stepped.get(keys.NEXT), keys.DONE)
            raw = base.given[-1].where(done, base.given[-2]) if done.any() else base.given[-1]
        return steps, env, writers

    def _watch(
        self, method: Any, note: Callable[[], None], seed: int, before: Any, row: TensorDictBase
    ) -> TensorDictBase:
        entries = {key: (x, version_of(x)) for key, x in self._wanted_in(row).items()}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            row = method(before, row)
        for key, value in self._wanted_in(row).items():
            old, version = entries.get(key, (None, None))
            if value is not old or version_of(value) != version:
                note()
        return row

    def _wanted_in(self, row: TensorDictBase) -> dict[Key, Tensor]:
        return {k: x for k, x in full_keys(row).items() if len(k) > 1 and k[1] in self._wanted}

    def _start(self) -> State:
        """Prepare the chain for the steps that were played, and return its first state."""
        self.chain.prepare(_ENVS, torch.device("cpu"))
        return {key: x.expand(_ENVS, *x.shape) for key, x in self.chain.blank_state.items()}

    def _fault(self, plan: Plan) -> str | None:
        """How the function differs from the transforms in an env, if it does."""
        self.chain.adopt(plan, self._example)
        self.chain.forget_copies()
        state = self._start()
        try:
            for raw, expected, taken in self._steps:
                seen, state = self.chain.see(raw, state)
                row, state = self.chain.act(
                    seen.update(expected.select(*self.chain.env.action_keys)), state
                )
                actions = full_keys(taken.select(*innermost(self.chain.env).action_keys))
                for key, value in (self._wanted_in(expected) | actions).items():
                    own = (row if key[1] == keys.ACTION else seen)[key]
                    if own.shape != value.shape or not (self._is_random or _close(own, value)):
                        return f"they then give another {'.'.join(key)}"
        except Exception as error:  # a user's transform fails in its own way without an entry
            return f"they then fail ({' '.join(repr(error).split())[:200]})"
        return None

    @functools.cached_property
    def mixes_agents(self) -> bool:
        """Whether what the first agent of a group sees depends on what the others observe."""
        state = self._start()
        raw, other = self._steps[0].raw, self._steps[1].raw
        for group in groups_in(raw) if not self._is_random else ():
            changed = raw.clone().update(other.select(*self.chain.inputs).clone())
            changed.get(group)[:, 0] = raw.get(group)[:, 0]
            ours, theirs = (self._wanted_in(self.chain.see(x, state)[0]) for x in (raw, changed))
            if not all(_close(x[:, 0], theirs[k][:, 0]) for k, x in ours.items() if k[0] == group):
                return True
        return False


def _close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first.double(), second.double(), 1e-5, 1e-6, equal_nan=True)


def _same_play(first: Sequence[_Step], second: Sequence[_Step]) -> bool:
    rows = ((full_keys(a.seen), full_keys(b.seen)) for a, b in zip(first, second, strict=True))
    return all(_close(x, theirs[key]) for ours, theirs in rows for key, x in ours.items())


def _attributes(env: EnvBase) -> dict[Key, Any]:
    return {
        (number, path, name): value
        for number, part in enumerate(transforms_of(env))
        for path, module in part.named_modules()
        for name, value in (vars(module) | buffers_of(module)).items()
        if value is not buffers_of(module)
    }


def _attributes_by_env(env: EnvBase, smaller: EnvBase) -> dict[Key, tuple[Any, list[Any]]]:
    """Those that hold a tensor whose first dimension is the number of envs, in both batches."""
    found, others = {}, _attributes(smaller)
    for place, value in _attributes(env).items():
        (leaves, tree), theirs = tree_flatten(value), tree_flatten(others.get(place))[0]
        sizes = (
            [getattr(x, "shape", ())[:1] for x in pair]
            for pair in zip(leaves, theirs, strict=False)
        )
        by_env = [
            isinstance(x, Tensor) and n == [(_ENVS,), (_OTHER_ENVS,)]
            for x, n in zip(leaves, sizes, strict=False)
        ]
        if any(by_env) and len(leaves) == len(theirs):
            found[place] = (
                tree,
                [None if own else (x,) for x, own in zip(leaves, by_env, strict=True)],
            )
    return found
