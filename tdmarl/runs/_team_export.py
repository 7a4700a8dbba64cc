"""A whole team's policy as one program, on plain dicts of tensors."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.export import Dim

from tdmarl import keys
from tdmarl._utils import replacing, tree_map
from tdmarl.comm_models import Actor, SuperAgent, by_name
from tdmarl.errors import UsageError
from tdmarl.masks import acting, groups_in
from tdmarl.runs._programs import dtype_name, flattened, is_random, traced, write
from tdmarl.runs._rehearsal import Rehearsal, links_at
from tdmarl.transforms import MEMORY


class _Program(nn.Module):
    """All that a group remembers travels in one tensor, `memory`, which starts as zeros."""

    def __init__(self, policy: SuperAgent, row: TensorDictBase) -> None:
        """`row` holds the inputs of a first step."""
        super().__init__()
        self.policy, self._groups = policy, groups_in(row)
        after = policy(row.copy())
        self._states: dict[str, dict[Any, int]] = {}
        self.example = _as_inputs(row)
        for group in policy.actors:
            states = after.get((group, keys.NEXT_MEMORY), None)
            leaves = () if states is None else states.items(True, True)
            self._states[group] = sizes = {key: value.shape[-1] for key, value in leaves}
            if sizes:
                self.example[group][keys.MEMORY] = torch.zeros(
                    *row.get(group).shape, sum(sizes.values())
                )

    def has_stateful_transforms(self) -> bool:
        return any(MEMORY in sizes for sizes in self._states.values())

    def forward(self, inputs: dict[str, Any]) -> dict[str, dict[str, Any]]:
        given = dict(inputs)
        for group in self._groups:
            entries, sizes = dict(inputs[group]), self._states.get(group, {})
            memory = entries.pop(keys.MEMORY, None)
            given[group] = agents = TensorDict(entries, entries[keys.ALIVE].shape)
            parts = () if memory is None else memory.split(list(sizes.values()), -1)
            for key, part in zip(sizes, parts, strict=True):
                agents.set((keys.MEMORY, key), part)
        row, outputs = self.policy(TensorDict(given, agents.shape[:1])), {}
        for group, sizes in self._states.items():
            outputs[group] = row.get(group).select(keys.ACTION).to_dict()
            if sizes:
                states = [row.get((group, keys.NEXT_MEMORY, key)) for key in sizes]
                outputs[group][keys.MEMORY] = torch.cat(states, -1)
        return outputs


def export_team(policy: SuperAgent, rehearsal: Rehearsal, file: Path) -> dict[str, str]:
    """Returns the dtype and the shape of each input."""
    module = _Program(policy, rehearsal.first)
    program, groups = _exported(module), groups_in(rehearsal.first)

    def replay(rows: list[TensorDictBase]) -> Iterator[tuple[Tensor, Tensor]]:
        memory = {g: own[keys.MEMORY] for g in groups if keys.MEMORY in (own := module.example[g])}
        for row in rows:
            inputs = _as_inputs(row.select(*rehearsal.first.keys(True, True)))
            outputs = run(inputs | {g: inputs[g] | {keys.MEMORY: x} for g, x in memory.items()})
            memory = {group: outputs[f"{group}.{keys.MEMORY}"] for group in memory}
            for group in policy.actors:
                acts = acting(agents := row.get(group))
                for name, action in by_name(agents.select(keys.ACTION)).items():
                    yield outputs[f"{group}.{name}"][acts], action[acts]

    with replacing(file) as draft:
        run = write(program, module.example, draft)
        rehearsal.compare(replay, is_random=is_random(program, module.example))
    values = {x.name: x.meta.get("val") for x in program.graph.find_nodes(op="placeholder")}
    names = zip(flattened(module.example), program.graph_signature.user_inputs, strict=True)
    by_slot = flattened({group: module.example[group] for group in groups})
    return {name: _describe(values[own], has_slots=name in by_slot) for name, own in names}


def _as_inputs(row: TensorDictBase) -> dict[str, Any]:
    return row.apply(lambda x: x.contiguous().clone()).to_dict()


def _exported(module: _Program) -> torch.export.ExportedProgram:
    """For any team size if that can be traced, as a transform may need to know the size."""
    policy = module.policy

    def export(*, any_size: bool) -> torch.export.ExportedProgram:
        envs, shapes = Dim("envs"), {}
        for number, (name, example) in enumerate(module.example.items()):
            sizes: dict[int, Any] = {0: envs}
            if any_size and name in policy.actors:
                slots = {True: Dim(f"slots_{number}"), None: Dim.AUTO, False: Dim.STATIC}
                sizes[1] = slots[_any_size(policy, policy.actors[name])]
            shapes[name] = tree_map(lambda _, sizes=sizes: sizes, example)
        return traced(module, module.example, shapes)

    if not module.has_stateful_transforms():
        with contextlib.suppress(UsageError):
            return export(any_size=True)
    return export(any_size=False)


def _describe(value: Any, *, has_slots: bool) -> str:
    sizes: list[Any] = ["envs", *value.shape[1:]]
    if has_slots and not (isinstance(sizes[1], int) or sizes[1].node.expr.is_number):
        sizes[1] = "slots"
    return f"{dtype_name(value)} [{', '.join(map(str, sizes))}]"


def _any_size(policy: SuperAgent, actor: Actor) -> bool | None:
    """Whether the group's size can vary; `None` if a user's channel or a transform decides that."""
    by_slot = actor.agent_index or actor.net.slots or actor.head.differs_by_slot
    said = [
        link.channel.any_size
        for link in links_at(policy.actors, actor)
        if link.sender == actor.group or link.channel.entries or link.channel.any_size is None
    ]
    if actor.slots == 1 or by_slot or actor.is_central or False in said:
        return False
    return None if None in said or any(x.runs_eagerly for x in policy.actors.values()) else True
