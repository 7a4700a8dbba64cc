"""A small simulator with the API of Isaac Lab's `DirectMARLEnv`.

As in that class, only one may be open, `step` resets the envs in which all agents have terminated
or all have timed out, tensors are written in place, and random numbers come from torch's global
generator. `final_obs` exists only in its later versions.
"""

from types import SimpleNamespace

import gymnasium
import numpy as np
import torch
from gymnasium import spaces


class Carts(gymnasium.Env):
    """A cart and a switch each get -1 for a wrong move. The cart's crash ends the episode."""

    is_open, opened = False, 0

    def __init__(self, num_envs, device="cpu", has_final_obs=True, limit=4):
        if Carts.is_open:
            raise RuntimeError("a simulation is open already")
        Carts.is_open, Carts.opened = True, Carts.opened + 1
        self.num_envs, self.device = num_envs, str(device)
        self.cfg = SimpleNamespace(state_space=2, limit=limit)
        if has_final_obs:
            self.cfg.compute_final_obs = False
        self.agents = self.possible_agents = ["cart", "switch"]
        self.state_space = spaces.Box(-np.inf, np.inf, (2,))
        self.observation_spaces = dict.fromkeys(self.agents, self.state_space)
        self.action_spaces = {
            "cart": spaces.Box(-np.inf, np.inf, (1,)),
            "switch": spaces.Discrete(2),
        }
        self.world = torch.zeros(num_envs, 2, device=device)  # the cart's place, and the time
        self.extras = {agent: {} for agent in self.agents}

    def reset(self, seed=None, options=None):
        if seed is not None:
            torch.manual_seed(seed)
        self._reset_idx(torch.arange(self.num_envs))
        return self._get_observations(), self.extras

    def step(self, actions):
        assert actions["switch"].shape == (self.num_envs, 1)
        self.world[:, :1] += actions["cart"].clamp_(-1, 1)
        self.world[:, 1] += 1
        crashed, is_late = self.world[:, 0].abs() > 1.5, self.world[:, 1] >= self.cfg.limit
        rewards = {"cart": -self.world[:, 0].abs(), "switch": actions["switch"][:, 0] - 1.0}
        self.extras["log"] = {"crashed": crashed}
        if len(ended := (crashed | is_late).nonzero()[:, 0]):
            if getattr(self.cfg, "compute_final_obs", False):
                for agent, seen in self._get_observations().items():
                    self.extras[agent]["final_obs"] = seen
            self._reset_idx(ended)
        ends = (dict.fromkeys(self.agents, x) for x in (crashed, is_late))
        return self._get_observations(), rewards, *ends, self.extras

    def state(self):
        return self.world

    def _get_observations(self):
        return {"cart": self.world, "switch": -self.world}

    def _reset_idx(self, envs):
        self.world[envs, 0], self.world[envs, 1] = torch.rand(len(envs), device=self.device), 0

    def close(self):
        Carts.is_open = False
