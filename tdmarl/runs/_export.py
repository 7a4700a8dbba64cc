"""A policy as a `torch.export` program, on plain dicts of tensors."""

import contextlib
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torch.export import Dim
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from tdmarl import keys
from tdmarl._utils import (
    attribute_of,
    checked_output,
    innermost,
    replacing,
    transforms_of,
    tree_flatten_with_path,
    tree_map,
)
from tdmarl.comm_models import Actor, SuperAgent, executing
from tdmarl.config import changed_link
from tdmarl.errors import UsageError
from tdmarl.masks import groups_in
from tdmarl.runs._loading import load_run
from tdmarl.transforms import (
    MEMORY,
    Reshape,
    as_raw,
)

_FLAGS = keys.ALIVE, keys.MASK, keys.IS_INIT
_ENVS = 2  # torch would fix a size of 1


class _Program(nn.Module):
    """All that a group remembers travels in one tensor, `memory`, which starts as zeros."""

    def __init__(self, policy: SuperAgent, row: TensorDictBase) -> None:
        """`row` holds the inputs of a first step."""
        super().__init__()
        self.policy, self._groups = policy, groups_in(row)
        after = policy(row.copy())
        self._states: dict[str, dict[Any, int]] = {}
        self.example: dict[str, Any] = row.apply(lambda x: x.contiguous().clone()).to_dict()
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


def export_run(
    path: str | Path, out: str | Path, *, sample: bool = False, trust_code: bool = False
) -> dict[str, str]:
    """Write a run's policy to the `.pt2` file `out`. Returns its inputs' dtypes and shapes.

    The program takes the env's raw observations, for any number of envs, and gives actions in the
    env's terms. `docs/runs.md` shows how to call it.

    Args:
        path: the run folder; or its `best` folder, or one of its checkpoints.
        out: the file to write.
        sample: it draws actions, from torch's global generator, instead of taking the likeliest.
        trust_code: as for `load_run`.

    Examples:
        >>> import tempfile
        >>> from tdmarl.trainers import Config, train
        >>> with tempfile.TemporaryDirectory() as out:
        ...     _ = train(Config(env="tdmarl/two_step", frames=512, progress=False), out)
        ...     export_run(out, f"{out}/policy.pt2", sample=True)["agents.observation"]
        'float32 [envs, slots, 5]'
    """
    file = checked_output(out, (".pt2",))
    env, policy = load_run(path, num_envs=_ENVS, trust_code=trust_code)
    policy = SuperAgent(policy.actors.values())  # without those who stood in for some slots
    for link in (link for actor in policy.actors.values() for link in actor.links):
        real = {"loss": 0.0, "noise": 0.0, "delay": link.shortest_delay}  # it has its own faults
        link.tune(changed_link(link.settings, real))
    mode = ExplorationType.RANDOM if sample else ExplorationType.DETERMINISTIC
    with contextlib.closing(env), torch.no_grad(), executing(), set_exploration_type(mode):
        module = _Program(policy.requires_grad_(False), _first_inputs(env, policy))
        program = _exported(module)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the user's paths
    with replacing(file) as draft:
        torch.export.save(program, draft)
    inputs = {
        node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")
    }
    leaves: Any = tree_flatten_with_path(module.example)[0]
    paths = [[part.key for part in path] for path, _ in leaves]
    return {
        ".".join(path): _describe(inputs[name], has_slots=path[0] in env.group_map)
        for path, name in zip(paths, program.graph_signature.user_inputs, strict=True)
    }


def _first_inputs(env: EnvBase, policy: SuperAgent) -> TensorDictBase:
    """The raw entries that the policy reads, from a reset."""
    row, base = env.reset()[[0] * _ENVS], innermost(env)
    for group in groups_in(row):
        row.set(group, as_raw(row.get(group)))
    spec, wanted = base.observation_spec, list[Any]()
    of_the_env = {name for group in groups_in(spec) for name in spec[group].keys()}  # noqa: SIM118
    pads = any(isinstance(part, Reshape) for part in transforms_of(env))
    gives_masks = pads or attribute_of(base, "gives_masks", True)
    for group, actor in policy.actors.items():
        lens: Any = actor.lens
        read = [(keys.OBSERVATION,), (keys.CAN_SPEAK,), (keys.CAN_HEAR,)]
        read += [key for link in _links(policy, actor) for key in link.entries]
        wanted += [(group, *key) for key in read if key[0] in of_the_env or lens.is_empty]
        wanted += [(group, keys.ACTION_MASK)] * (gives_masks or actor.has_met_masks)
        wanted += lens.inputs(row, actor.entries)
    groups = [group for group in groups_in(row) if any(key[0] == group for key in wanted)]
    return row.select(*wanted, *((g, name) for g in groups for name in _FLAGS), strict=False)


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
        return torch.export.export(module, (module.example,), dynamic_shapes=(shapes,))

    if not module.has_stateful_transforms():
        with contextlib.suppress(RuntimeError, TypeError):
            return export(any_size=True)
    try:
        return export(any_size=False)
    except (RuntimeError, TypeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise UsageError(
            f"torch.export can't trace the policy ({cause}); write your transforms, encoder and "
            "channel without branches on a tensor's value or on the number of envs"
        ) from error


def _describe(value: Any, *, has_slots: bool) -> str:
    if not has_slots:
        return f"{str(value.dtype).removeprefix('torch.')} {['envs', *value.shape[1:]]}".replace(
            "'", ""
        )
    slots = value.shape[1]
    is_fixed = isinstance(slots, int) or slots.node.expr.is_number
    sizes = ["envs", slots if is_fixed else "slots", *value.shape[2:]]
    return f"{str(value.dtype).removeprefix('torch.')} [{', '.join(map(str, sizes))}]"


def _links(policy: SuperAgent, actor: Actor) -> list[Any]:
    links = (link for each in policy.actors.values() for link in each.links)
    return [link for link in links if actor.group in (link.sender, link.receiver)]


def _any_size(policy: SuperAgent, actor: Actor) -> bool | None:
    """Whether the group's size can vary; `None` if a user's channel or a transform decides that."""
    by_slot = actor.agent_index or actor.net.slots or actor.head.differs_by_slot
    said = [
        link.channel.any_size
        for link in _links(policy, actor)
        if link.sender == actor.group or link.channel.entries or link.channel.any_size is None
    ]
    if actor.slots == 1 or by_slot or actor.is_central or False in said:
        return False
    return None if None in said or any(x.runs_eagerly for x in policy.actors.values()) else True
