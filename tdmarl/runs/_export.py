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
from tdmarl._utils import checked_output, replacing, tree_flatten_with_path, tree_map
from tdmarl.comm_models import Actor, SuperAgent
from tdmarl.envs import transforms_of
from tdmarl.errors import UsageError
from tdmarl.runs._loading import load_run
from tdmarl.transforms import EpisodeReturns, NormalizeObservation, RewardTransform

_FLAGS = keys.ALIVE, keys.MASK, keys.IS_INIT, keys.ACTION_MASK, keys.CAN_SPEAK, keys.CAN_HEAR
_ENVS = 2  # torch would fix a size of 1


class _Program(nn.Module):
    """All that a group remembers travels in one tensor, `memory`, which starts as zeros."""

    def __init__(self, policy: SuperAgent, normalizers: list[Any], row: TensorDictBase) -> None:
        super().__init__()
        self.policy, self._normalizers = policy, normalizers
        self.statistics = nn.ModuleList(each.moments for each in normalizers)
        after = policy(row.copy())
        self._states: dict[str, dict[Any, int]] = {}
        self.example: dict[str, dict[str, Any]] = {}
        for group, actor in policy.actors.items():
            agents, states = row.get(group), after.get((group, keys.NEXT_MEMORY), None)
            leaves = () if states is None else states.items(True, True)
            self._states[group] = sizes = {key: value.shape[-1] for key, value in leaves}
            places = [key for link in _links(policy, actor) for key in link.channel.entries]
            wanted = agents.select(keys.OBSERVATION, *_FLAGS, *places, strict=False)
            self.example[group] = wanted.apply(lambda x: x.contiguous().clone()).to_dict()
            if sizes:
                self.example[group][keys.MEMORY] = torch.zeros(*agents.shape, sum(sizes.values()))

    def forward(self, inputs: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        groups = {}
        for group, sizes in self._states.items():
            entries = dict(inputs[group])
            memory = entries.pop(keys.MEMORY, None)
            groups[group] = agents = TensorDict(entries, entries[keys.ALIVE].shape)
            parts = () if memory is None else memory.split(list(sizes.values()), -1)
            for key, part in zip(sizes, parts, strict=True):
                agents.set((keys.MEMORY, key), part)
        row = TensorDict(groups, agents.shape[:1])
        for normalizer in self._normalizers:
            row = normalizer.forward(row)
        row, outputs = self.policy(row), {}
        for group, sizes in self._states.items():
            outputs[group] = row.get(group).select(keys.ACTION).to_dict()
            if sizes:
                states = [row.get((group, keys.NEXT_MEMORY, key)) for key in sizes]
                outputs[group][keys.MEMORY] = torch.cat(states, -1)
        return outputs


def export_run(path: str | Path, out: str | Path, *, sample: bool = False) -> dict[str, str]:
    """Write a run's policy to the `.pt2` file `out`. Returns its inputs' dtypes and shapes.

    The program runs for any number of envs. `docs/runs.md` shows how to call it.

    Args:
        path: the run folder; or its `best` folder, or one of its checkpoints.
        out: the file to write.
        sample: it draws actions, from torch's global generator, instead of taking the likeliest.

    Examples:
        >>> import tempfile
        >>> from tdmarl.trainers import Config, train
        >>> with tempfile.TemporaryDirectory() as out:
        ...     _ = train(Config(env="tdmarl/two_step", frames=512, progress=False), out)
        ...     export_run(out, f"{out}/policy.pt2", sample=True)["agents.observation"]
        'float32 [envs, slots, 5]'
    """
    file = checked_output(out, (".pt2",))
    env, policy = load_run(path, num_envs=_ENVS)
    policy = SuperAgent(policy.actors.values())  # without those who stood in for some slots
    with contextlib.closing(env), torch.no_grad():
        normalizers = _normalizers(env)
        row = env.reset()[[0] * _ENVS]
        with set_exploration_type(
            ExplorationType.RANDOM if sample else ExplorationType.DETERMINISTIC
        ):
            module = _Program(policy.requires_grad_(False).eval(), normalizers, row)
            envs, shapes = Dim("envs"), {}
            for number, (group, actor) in enumerate(policy.actors.items()):
                slots = {True: Dim(f"slots_{number}"), None: Dim.AUTO, False: Dim.STATIC}
                sizes = {0: envs, 1: slots[_any_size(policy, actor)]}
                shapes[group] = tree_map(lambda _, sizes=sizes: sizes, module.example[group])
            program = torch.export.export(module, (module.example,), dynamic_shapes=(shapes,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the user's paths
    with replacing(file) as draft:
        torch.export.save(program, draft)
    inputs = {
        node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")
    }
    paths = [path for path, _ in tree_flatten_with_path(module.example)[0]]
    return {
        ".".join(part.key for part in path): _describe(inputs[name])  # type: ignore[attr-defined]
        for path, name in zip(paths, program.graph_signature.user_inputs, strict=True)
    }


def _describe(value: Any) -> str:
    slots = value.shape[1]
    is_fixed = isinstance(slots, int) or slots.node.expr.is_number
    sizes = ["envs", slots if is_fixed else "slots", *value.shape[2:]]
    return f"{str(value.dtype).removeprefix('torch.')} [{', '.join(map(str, sizes))}]"


def _links(policy: SuperAgent, actor: Actor) -> list[Any]:
    links = (link for each in policy.actors.values() for link in each.links)
    return [link for link in links if actor.group in (link.sender, link.receiver)]


def _any_size(policy: SuperAgent, actor: Actor) -> bool | None:
    """Whether the group's size can vary; `None` if a user's channel decides that."""
    by_slot = actor.agent_index or actor.net.slots or actor.head.differs_by_slot
    said = [
        link.channel.any_size
        for link in _links(policy, actor)
        if link.sender == actor.group or link.channel.entries or link.channel.any_size is None
    ]
    if actor.slots == 1 or by_slot or False in said:
        return False
    return None if None in said else True


def _normalizers(env: EnvBase) -> list[NormalizeObservation]:
    """The env's last transforms, if they normalise. The program takes what goes into them."""
    found = []
    for part in transforms_of(env):
        if isinstance(part, NormalizeObservation):
            part.frozen = True
            found.append(part)
        elif found and not isinstance(part, RewardTransform | EpisodeReturns):
            raise UsageError(
                f"{type(part).__name__} follows NormalizeObservation in the env, so the program "
                "can't hold the statistics; normalise last, or with --normalize_observation true"
            )
    return found
