"""An episode of the team on raw rows, with which an exported program is compared."""

import itertools
from collections.abc import Callable, Iterator, Mapping

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from tdmarl import keys
from tdmarl._utils import attribute_of, innermost, own_randomness, transforms_of
from tdmarl.collectors import Collector
from tdmarl.comm_models import Actor, Link, SuperAgent
from tdmarl.errors import UsageError
from tdmarl.masks import flag, groups_in
from tdmarl.runs._links import links_of
from tdmarl.transforms import Reshape, as_raw

FLAGS = keys.ALIVE, keys.MASK, keys.IS_INIT
ENVS = 2  # torch would fix a size of 1
_MOST_STEPS, _FEWEST_STEPS, _MOST_AGENT_STEPS = 200, 4, 2000
_ATTEMPTS = 2  # rounding may tip a choice or a bit over once, but hardly twice
_TOLERANCE, _WITH_BITS = 1e-4, 1e-2  # a number may be rounded to the next level

# From the team's rows: pairs of an action of the program, and the same action of the team.
Replay = Callable[[list[TensorDictBase]], Iterator[tuple[Tensor, Tensor]]]


class Rehearsal:
    """Plays `policy` as an exported program would: on the env's raw entries alone.

    Args:
        env: the run's.
        players: what plays that env, which may include substitutes.
        policy: what is exported.
    """

    def __init__(self, env: EnvBase, players: SuperAgent, policy: SuperAgent) -> None:
        self._env, self._players, self._policy = env, players, policy
        row = _raw(env.reset())
        self._keys = _keys_read(env, policy, row)
        self.first = row.select(*self._keys, strict=False)

    def episode(self, seed: int = 0) -> list[TensorDictBase]:
        """Its rows with the team's greedy actions. A long one is cut short."""
        agents = sum(actor.slots for actor in self._policy.actors.values())
        steps = max(_FEWEST_STEPS, min(_MOST_STEPS, _MOST_AGENT_STEPS // agents))
        env, mode, rows = self._env, ExplorationType.DETERMINISTIC, list[TensorDictBase]()
        with own_randomness(seed), set_exploration_type(mode):
            env.set_seed(seed)
            played = Collector(env, self._players, frames_per_batch=1, exploration_type=mode)
            for batch in itertools.islice(played, steps):
                row = _raw(batch[:, 0]).select(*self._keys, strict=False)
                for group in self._policy.actors if rows else ():
                    if (memory := rows[-1].get((group, keys.NEXT_MEMORY), None)) is not None:
                        row.set((group, keys.MEMORY), memory.copy())
                rows.append(self._policy(row))
                if flag(batch.get(keys.NEXT), keys.DONE)[0, 0]:
                    break
        return rows

    def compare(self, replay: Replay, *, is_random: bool) -> dict[str, float | None]:
        """The steps that were replayed, and the largest difference of an action.

        A program that draws random numbers is only run.
        """
        has_bits = any(link.bits for link in links_of(self._policy))
        for seed in range(_ATTEMPTS):
            pairs = list(replay(rows := self.episode(seed)))
            if is_random:
                return {"steps": len(rows), "largest_difference": None}
            gaps = [(x.double() - y.double()).abs().flatten() for x, y in pairs]
            sizes = [1 + y.abs().flatten() * y.is_floating_point() for _, y in pairs]
            gap, size = torch.cat([torch.zeros(1), *gaps]), torch.cat([torch.ones(1), *sizes])
            if (gap <= size * (_WITH_BITS if has_bits else _TOLERANCE)).all():
                return {"steps": len(rows), "largest_difference": gap.max().item()}
        raise UsageError(
            f"in a replayed episode, the exported actions differ from the team's by up to "
            f"{gap.max():.3g}, so nothing was written; see that your transforms, encoder and "
            "channel use only an agent's own entries and its inbox, and keep no Python state"
        )


def _raw(row: TensorDictBase) -> TensorDictBase:
    """The first env's, several times."""
    row = row.exclude(keys.NEXT)[[0] * ENVS]
    for group in groups_in(row):
        row.set(group, as_raw(row.get(group)))
    return row


def _keys_read(env: EnvBase, policy: SuperAgent, row: TensorDictBase) -> list[NestedKey]:
    base, wanted = innermost(env), list[tuple[str, ...]]()
    spec = base.observation_spec
    of_the_env = {name for group in groups_in(spec) for name in spec[group].keys()}  # noqa: SIM118
    pads = any(isinstance(part, Reshape) for part in transforms_of(env))
    gives_masks = pads or attribute_of(base, "gives_masks", True)
    for group, actor in policy.actors.items():
        assert actor.lens is not None
        read: list[tuple[str, ...]] = [(keys.OBSERVATION,), (keys.CAN_SPEAK,), (keys.CAN_HEAR,)]
        read += [key for link in links_at(policy.actors, actor) for key in link.entries]
        wanted += [(group, *key) for key in read if key[0] in of_the_env or actor.lens.is_empty]
        wanted += [(group, keys.ACTION_MASK)] * (gives_masks or actor.has_met_masks)
        wanted += actor.lens.inputs(row, actor.entries)
    groups = [group for group in groups_in(row) if any(key[0] == group for key in wanted)]
    return [*wanted, *((group, name) for group in groups for name in FLAGS)]


def links_at(actors: Mapping[str, Actor], actor: Actor) -> list[Link]:
    """Those on which its group speaks or listens."""
    links = (link for each in actors.values() for link in each.links)
    return [link for link in links if actor.group in (link.sender, link.receiver)]
