"""What one robot runs: a program for each group, and a manifest."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import quote

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torchrl.envs import EnvBase

from tdmarl import keys
from tdmarl._utils import JSON, replacing
from tdmarl.comm_models import Link, Robot, SuperAgent, by_name
from tdmarl.comm_models import robot_names as names
from tdmarl.masks import flag, groups_in
from tdmarl.runs._links import links_of, without_chance
from tdmarl.runs._manifest import described_group, described_link, rounds_of
from tdmarl.runs._programs import Runner, is_random, traced, write
from tdmarl.runs._rehearsal import FLAGS, Rehearsal

_Agent = tuple[str, int]  # its group and its slot


def export_robots(
    env: EnvBase, policy: SuperAgent, rehearsal: Rehearsal, folder: Path, format: str, sample: bool
) -> dict[str, str]:
    """Returns the dtype and the shape of each input, as `GROUP.NAME`."""
    links = list(links_of(policy))
    trained = {link: described_link(link) for link in links}
    without_chance(policy, keeps_losses=True)  # so the replay has all kinds of inboxes
    rows, robots, programs = rehearsal.episode(), dict[str, Robot](), dict[str, ExportedProgram]()
    for group, actor in policy.actors.items():
        seen = _seen(policy, group, rehearsal.first, rows)
        robots[group] = Robot(actor, links, seen, explore=sample)
        programs[group] = _traced(robots[group])
    files = {group: f"{quote(group, safe='')}.{format}" for group in robots}
    for actor in policy.actors.values():
        actor.record = True  # which says whose packets arrive
    with contextlib.ExitStack() as stack:
        draft = stack.enter_context(replacing(folder / "manifest.json"))
        runners = {}
        for number, (group, robot) in enumerate(robots.items()):
            file = stack.enter_context(replacing(folder / files[group], tag=str(number)))
            runners[group] = write(programs[group], robot.example(), file)
        check = rehearsal.compare(
            lambda rows: _replay(robots, runners, rows),
            is_random=any(is_random(programs[g], robot.example()) for g, robot in robots.items()),
        )
        groups: dict[str, JSON] = {
            group: {"file": files[group]}
            | described_group(env, robot, runners[group](robot.example()), trained)
            for group, robot in robots.items()
        }
        manifest = {"format": format, "rounds": rounds_of(links), "groups": groups, "check": check}
        draft.write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
    return {
        f"{group}.{name}": f"{entry['dtype']} [{', '.join(map(str, entry['shape']))}]"
        for group, own in groups.items()
        for name, entry in own["inputs"].items()
    }


def _seen(
    policy: SuperAgent, group: str, first: TensorDictBase, rows: list[TensorDictBase]
) -> TensorDictBase:
    """One agent's entries. It needs no position for a range, which is the radio's matter."""
    actor, agents = policy.actors[group], first.get(group)
    assert actor.lens is not None
    read = {key[0] for link in links_of(policy) for key in link.channel.entries}
    read |= {key[1] for key in actor.lens.inputs(first, actor.entries) if len(key) > 1}
    pairs = itertools.pairwise(row.get(group) for row in rows)
    waits = any(
        (_waiting(now) & then[keys.ALIVE] & ~flag(then, keys.IS_INIT)).any() for now, then in pairs
    )
    unused = {*FLAGS, keys.POSITION} - (read & {keys.POSITION}) - ({keys.MASK} if waits else set())
    return agents.exclude(*unused)[0, 0]


def _waiting(agents: TensorDictBase) -> Tensor:
    return agents[keys.ALIVE] & ~agents[keys.MASK]


def _traced(robot: Robot) -> ExportedProgram:
    example = robot.example()
    shapes: dict[str, object] = dict.fromkeys(example)
    for number, link in enumerate(robot.incoming):
        sizes = {0: Dim(f"neighbours_{number}")}
        shapes |= {x: sizes for x in (names.packets(link), names.senders(link)) if x in example}
    return traced(robot, example, shapes)


def _replay(
    robots: Mapping[str, Robot], runners: Mapping[str, Runner], rows: list[TensorDictBase]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each agent runs its file on its own entries, and gets the packets that the team's got."""
    blanks = {group: robot.example(neighbours=0) for group, robot in robots.items()}
    rounds = rounds_of([link for robot in robots.values() for link in robot.incoming])
    lives: dict[_Agent, list[dict[str, Tensor]]] = {}  # each agent's outputs, step by step
    for row in (row[0] for row in rows):
        given: dict[_Agent, dict[str, Tensor]] = {}
        for group in (group for group in groups_in(row) if group in robots):
            for slot in row[group, keys.ALIVE].nonzero().flatten().tolist():
                own, me = row.get(group)[slot], (group, slot)
                lives[me] = [] if flag(own, keys.IS_INIT) else lives.get(me, [])
                known = by_name(own) | {names.SLOT: torch.tensor(slot)}
                known[names.STATE] = (
                    lives[me][-1][names.NEXT_STATE] if lives[me] else blanks[group][names.STATE]
                )
                given[me] = {name: known.get(name, x) for name, x in blanks[group].items()}
        lives = {me: [*lives[me], {}] for me in given}
        for _ in range(rounds + 1):
            for me, inputs in given.items():
                for link in robots[me[0]].incoming:
                    mail = _mail(link, row, me[1], lives)
                    inputs |= {name: x for name, x in mail.items() if name in inputs}
            for me, inputs in given.items():
                lives[me][-1] = runners[me[0]](inputs)
        for (group, slot), steps in lives.items():
            if (own := row.get(group)[slot])[keys.MASK]:
                for name, action in by_name(own.select(keys.ACTION)).items():
                    yield steps[-1][name], action


def _mail(
    link: Link, row: TensorDictBase, listener: int, lives: Mapping[_Agent, list[dict[str, Tensor]]]
) -> dict[str, Tensor]:
    """A listener's inputs from a link, if any packet has reached it."""
    arrived = row[link.receiver, keys.ARRIVED, link.from_name][listener].nonzero().flatten()
    outputs = [lives[link.sender, slot][-1 - link.shortest_delay] for slot in arrived.tolist()]
    if not (outputs and all(outputs)):
        return {}
    packets = torch.stack([own[names.packet(link)] for own in outputs])
    return {names.packets(link): packets, names.senders(link): arrived}
