"""A small env with JaxMARL's API, as a user would write it in a file."""

import jax
import jax.numpy as jnp
from jaxmarl.environments import MultiAgentEnv
from jaxmarl.environments.spaces import Box, Discrete


class Relay(MultiAgentEnv):
    """Each runner gets the length of its stride, and leaves at the goal. Time may run out first."""

    def __init__(self, goal=4, runners=2, has_way=True):
        super().__init__(runners)
        self.goal, self.has_way = goal, has_way
        self.observation_spaces = dict.fromkeys(self.agents, Box(0, 20, (2,)))
        self.action_spaces = dict.fromkeys(self.agents, Discrete(3))

    def reset(self, key):
        state = {"places": jax.random.uniform(key, (self.num_agents,)), "step": 0}
        return self.get_obs(state), state

    def get_obs(self, state):
        seen = [jnp.array([x, state["step"]]) for x in state["places"]]
        return dict(zip(self.agents, seen, strict=True)) | {"world_state": state["places"]}

    def get_avail_actions(self, state):
        """Only every other stride may be long."""
        legal = jnp.array([True, True, state["step"] % 2 == 0]) & self.has_way
        return dict.fromkeys(self.agents, legal)

    def step_env(self, key, state, actions):
        strides = jnp.array([actions[agent] for agent in self.agents])
        state = {"places": state["places"] + strides, "step": state["step"] + 1}
        arrived, is_late = state["places"] >= self.goal, state["step"] == 5
        dones = dict(zip(self.agents, arrived | is_late, strict=True))
        rewards = dict(zip(self.agents, strides, strict=True))
        infos = {"truncated": is_late & ~arrived.all(), "bonus": dict.fromkeys(self.agents, 10.0)}
        return (
            self.get_obs(state),
            state,
            rewards,
            dones | {"__all__": arrived.all() | is_late},
            infos,
        )
