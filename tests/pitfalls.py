"""Small envs and parts, each of which a careless default would get wrong."""

import dataclasses
import enum
import json
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from torchrl.envs import Transform
from torchrl.trainers import TrainerHookBase

from tdmarl.algorithms import MAPPO, option
from tdmarl.collectors import Budget
from tdmarl.tasks import Task, View
from tdmarl.trainers import Config, train

SEEN = ("agents", "observation")


def fit(out, env, **options):
    usual = {"frames": 64, "num_envs": 8, "batch": Budget(size=32), "hidden": [8], "epochs": 1}
    train(Config(env=env, progress=False, **usual | options), out)
    return out


def lines(run):
    return list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))


class Relay(Task):
    """Each of two agents sees a sign, and is paid for saying the other's."""

    def __init__(self, num_envs, seed, device):
        super().__init__(num_envs, seed, device, agents=2, observation=1, action=2)

    def initial_state(self):
        return {"up": self.integers(2, *self.team_shape)}

    def transition(self, state, action):
        return action == state["up"].roll(1, -1), True, False

    def observe(self, state):
        return View(state["up"][..., None] * 2.0 - 1)


class Game(ParallelEnv):
    """Two agents see `level`, and get it at each of `length` steps. They fill the same array."""

    metadata: ClassVar = {"name": "game"}

    def __init__(self, level=1.0, length=3, names=("p_0", "p_1")):
        self.level, self.length, self.possible_agents = level, length, list(names)
        self.buffer = np.zeros(1, np.float32)

    def observation_space(self, agent):
        return spaces.Box(-1e4, 1e4, (1,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def see(self):
        return self.level

    def pay(self, actions):
        return dict.fromkeys(actions, self.level)

    def info(self):
        return {}

    def outputs(self):
        self.buffer[:] = self.see()
        return (dict.fromkeys(self.possible_agents, x) for x in (self.buffer, self.info()))

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return tuple(self.outputs())

    def step(self, actions):
        rewards, self.time = self.pay(actions), self.time + 1
        seen, infos = self.outputs()
        self.agents = self.agents * (self.time < self.length)
        ends = (dict.fromkeys(actions, x) for x in (not self.agents, False))
        return seen, rewards, *ends, infos


class HighCard(Game):
    """The first agent takes the difference of the two actions from the second."""

    def pay(self, actions):
        lead = float(np.subtract(*(actions[name] for name in self.possible_agents)))
        return dict(zip(self.possible_agents, (lead, -lead), strict=True))


class OneSimulator(Game):
    """All copies in a process advance one clock, which pays its time."""

    clock: ClassVar = [0]

    def see(self):
        return self.clock[0]

    def reset(self, seed=None, options=None):
        self.clock[0] = 0
        return super().reset(seed, options)

    def pay(self, actions):
        self.clock[0] += 1
        return dict.fromkeys(actions, self.clock[0])


class Terrain(enum.Enum):
    FLAT, STEEP = "flat", "steep"


@dataclasses.dataclass(frozen=True)
class Map:
    terrain: Terrain
    size: tuple


class Span(NamedTuple):
    low: int
    high: int


def typed(layout, span, prices, scale):
    assert type(scale) is np.float32
    assert layout == Map(Terrain.STEEP, (2, 3))
    return Game(level=prices[Terrain.STEEP] * span.high * float(scale))


class Shift(Transform):
    def __init__(self, by=0.0):
        super().__init__(in_keys=[SEEN], out_keys=[SEEN])
        self.by = by

    def _apply_transform(self, seen):
        return seen + self.by

    def _reset(self, before, row):
        return self._call(row)


class Drift(Shift):
    """Like running statistics, its shift grows with each step, in a plain attribute."""

    frozen = False

    def _step(self, before, row):
        self.by += not self.frozen
        return super()._step(before, row)


class Mirror(Transform):
    """Negates the actions on their way to the env."""

    def __init__(self):
        super().__init__(in_keys_inv=[("agents", "action")], out_keys_inv=[("agents", "action")])

    def _inv_apply_transform(self, action):
        return -action


class Stages(TrainerHookBase):
    """Sets the env's `level` to 2 at the start, and to 5 once 64 steps are done."""

    def __init__(self, directly=False):
        self.directly = directly

    def register(self, trainer, name):
        env = trainer.collector.env

        def go_to(level):
            for raw in env.raw_envs if self.directly else ():
                raw.level = level
            if not self.directly:
                env.set_parameters(level=level)

        trainer.register_op("setup", lambda: go_to(2.0))
        trainer.register_op("post_steps", lambda: trainer.collected_frames == 64 and go_to(5.0))


class Tamper(TrainerHookBase):
    """After the first batch, moves a `Shift` and closes the link. Logs what the rows show."""

    def register(self, trainer, name):
        def change():
            if trainer.collected_frames == 32:
                trainer.collector.env.transform.by = 50.0
                trainer.collector.policy.actors["agents"].links[0].channel.radius = 0.0

        def look(batch):
            return {"seen": batch["next", *SEEN].mean().round().item()}

        trainer.register_op("post_steps", change)
        trainer.register_op("pre_steps_log", look)


class Layered(torch.nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.norm, self.drop = torch.nn.BatchNorm1d(spec.shape[-1]), torch.nn.Dropout(0.5)

    def forward(self, seen):
        return self.drop(self.norm(seen.float()))


class Jittery(torch.nn.Module):
    def __init__(self, spec):
        super().__init__()

    def forward(self, seen):
        return seen + torch.randn_like(seen)


class Namesakes(MAPPO):
    alpha: float = option(-1.0, "Of my own.", -2, 0)
    heads: str = option("one", "Of my own.")
    pool: int = option(10**9, "Of my own.")

    def update(self, batch):
        return super().update(batch) | {"alpha": self.alpha, "letters": len(self.heads)}
