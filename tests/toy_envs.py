"""Small PettingZoo envs whose every output is known in advance."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Scripted(ParallelEnv):
    """`lives` are `(agent, step it is born at, step it leaves at, how it leaves)`.

    An agent observes `[step, its number]`, and earns `10 * step + its number`.
    """

    metadata: ClassVar = {"name": "scripted"}

    def __init__(self, lives=(("a_0", 0, 4, "truncated"), ("a_1", 0, 2, "terminated")), **options):
        self.lives = lives
        self.action_spaces = options.pop("action_spaces", {})
        if options.pop("roster", True):
            self.possible_agents = sorted({life[0] for life in lives})
        assert not options
        self.received = []

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (2,))

    def action_space(self, agent):
        return self.action_spaces.get(agent, spaces.Discrete(2))

    def _observe(self, agents):
        return {a: np.array([self.t, number(a)], np.float32) for a in agents}

    def reset(self, seed=None, options=None):
        self.t = 0
        self.agents = [agent for agent, born, _, _ in self.lives if born == 0]
        return self._observe(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert all(self.action_space(a).contains(action) for a, action in actions.items())
        self.received.append(actions)
        self.t += 1
        ends = {agent: how for agent, _, left, how in self.lives if left == self.t}
        self.agents = [agent for agent, born, left, _ in self.lives if born <= self.t < left]
        listed = [*self.agents, *ends]
        return (
            self._observe(listed),
            {a: 10.0 * self.t + number(a) for a in listed},
            {a: np.bool_(ends.get(a) in ("terminated", "both")) for a in listed},
            {a: np.bool_(ends.get(a) in ("truncated", "both")) for a in listed},
            {a: {} for a in listed},
        )


def number(agent):
    return int(str(agent).rpartition("_")[2])


class Matching(ParallelEnv):
    """One step. Each agent sees a number, and earns 1 for repeating it: 1 at best, each."""

    metadata: ClassVar = {"name": "matching"}
    SIZES: ClassVar = {"small_0": 2, "small_1": 2, "large_0": 4}

    def __init__(self, reward=1.0):
        self.possible_agents = list(self.SIZES)
        self.reward = reward
        self.rng = np.random.default_rng()

    def observation_space(self, agent):
        return spaces.Discrete(self.SIZES[agent])

    action_space = observation_space

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.shown = {agent: self.rng.integers(size) for agent, size in self.SIZES.items()}
        return self.shown, {agent: {} for agent in self.agents}

    def step(self, actions):
        self.agents = []
        rewards = {a: self.reward * float(actions[a] == self.shown[a]) for a in actions}
        ends = dict.fromkeys(actions, True), dict.fromkeys(actions, False)
        return self.shown, rewards, *ends, {agent: {} for agent in actions}
