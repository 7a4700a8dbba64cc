"""Small PettingZoo envs whose every output is known in advance."""

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st
from pettingzoo import AECEnv, ParallelEnv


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


class Turns(AECEnv):
    """`order` says who moves. A move pays the mover 1 and the others 100; `deaths` are by move."""

    metadata: ClassVar = {"name": "turns"}

    def __init__(self, order=("a_0", "a_1", "a_0", "a_1"), deaths=None):
        super().__init__()
        self.order, self.deaths = order, deaths or {}
        self.possible_agents = sorted(set(order))

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.array([self.t, number(agent)], np.float32)

    def reset(self, seed=None, options=None):
        self.t, self.agents, self.agent_selection = 0, list(self.possible_agents), self.order[0]
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        self.t += 1
        self.rewards = {agent: 1 if agent == mover else 100 for agent in self.agents}
        over = self.t == len(self.order)
        self.terminations = {a: over or self.deaths.get(self.t) == a for a in self.agents}
        self.agent_selection = mover if over else self.order[self.t]
        self._deads_step_first()


class Countdown(gymnasium.Env):
    """Observes and earns its step, and ends after `length`. `space` may replace the observation."""

    def __init__(self, length=3, space=None, action_space=None, ends="terminated"):
        self.length, self.ends, self.sampled = length, ends, space is not None
        self.observation_space = spaces.Box(0, 99, (1,)) if space is None else space
        self.action_space = spaces.Discrete(2) if action_space is None else action_space

    def _observe(self):
        self.last = self.observation_space.sample() if self.sampled else np.float32([self.t])
        return self.last

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        self.t = 0
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        assert self.t < self.length
        self.t += 1
        over = self.t == self.length
        ends = over and self.ends == "terminated", over and self.ends == "truncated"
        return self._observe(), float(self.t), *ends, {"step": self.t, "text": "hello"}


def tampered(change, **options):
    """A `Scripted` env whose step's outputs pass through `change(step, outputs)`, in place."""

    class Tampered(Scripted):
        def step(self, actions):
            outputs = super().step(actions)
            change(self.t, outputs)
            return outputs

    return Tampered(**options)


class Whisper(Matching):
    """One step. The speaker sees one of 3 numbers, and the listener earns 1 for naming it."""

    SIZES: ClassVar = {"speaker_0": 3, "listener_0": 1}

    def action_space(self, agent):
        return spaces.Discrete(3 if agent == "listener_0" else 1)

    def step(self, actions):
        seen, _, *rest = super().step(actions)
        right = actions["listener_0"] == self.shown["speaker_0"]
        return seen, {"speaker_0": 0.0, "listener_0": float(right)}, *rest


class Recall(gymnasium.Env):
    """Shows a bit at the first of three steps, and pays 1 for naming it at the last."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.bit = 0, self.np_random.integers(2)
        return self.bit, {}

    def step(self, action):
        self.t += 1
        return 2, float(self.t == 3 and action == self.bit), self.t == 3, False, {}


def team(steps=10, **sizes):
    """The lives of a `Scripted` env whose groups keep these sizes."""
    return [(f"{g}_{i}", 0, steps, "truncated") for g, size in sizes.items() for i in range(size)]


@st.composite
def populations(draw):
    """Lives in groups a and b. The first lasts for the whole episode."""
    length = draw(st.integers(2, 8))
    lives = [("a_0", 0, length, "truncated")]
    for i in range(1, draw(st.integers(1, 6))):
        born = draw(st.integers(0, length - 1))
        left = draw(st.integers(born + 1, length))
        lives.append((f"{draw(st.sampled_from('ab'))}_{i}", born, left, "terminated"))
    return lives


class Fragile(Countdown):
    """The first copy to make its step number `at` dies, hangs, raises, or is slow from then on.

    With `again`, every copy does. They agree through a file in `folder`, and list their processes.
    """

    def __init__(self, folder, fault=None, at=1, again=False, pause=0.0):
        super().__init__(length=5)
        self.folder, self.fault, self.at, self.again = Path(folder), fault, at, again
        self.pause, self.steps = pause, 0

    def step(self, action):
        self.steps += 1
        if self.steps == 1:
            (self.folder / f"{os.getpid()}.pid").touch()
        if self.steps == self.at and self.fault and self._is_chosen():
            if self.fault == "raise":
                raise ZeroDivisionError("the simulator broke")
            if self.fault == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            self.pause = 600 if self.fault == "hang" else 10 * self.pause
        time.sleep(self.pause)
        return super().step(action)

    def _is_chosen(self):
        if multiprocessing.current_process().name == "MainProcess" and not _in_ray():
            return False
        try:
            (self.folder / "chosen").touch(exist_ok=self.again)
        except FileExistsError:
            return False
        return True


def _in_ray():
    return "default_worker" in sys.argv[0]
