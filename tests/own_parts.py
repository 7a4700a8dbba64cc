"""A user's own parts, good and bad."""

import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import nn
from torchrl.envs import Transform
from torchrl.trainers import TrainerHookBase

from tdmarl.algorithms import IQL, MAPPO, Algorithm, option
from tdmarl.comm_models import Channel
from tdmarl.masks import acting, blank, masked_mean
from tdmarl.tasks import Task, View


class Encoder(nn.Module):
    def __init__(self, spec, width=5):
        super().__init__()
        self.layer = nn.Linear(spec.shape[-1], width)

    def forward(self, observation):
        return self.layer(observation).tanh()


class Loudest(Channel):
    def receive(self, features, place, inbox):
        return inbox.messages.amax(-2, keepdim=True).expand(*features.shape[:-1], -1)


class Pooling(nn.Module):
    def __init__(self, size=3):
        super().__init__()
        self.speak = nn.LazyLinear(size)

    def forward(self, features, mask):
        said = blank(self.speak(features), mask)
        return said.sum(1, keepdim=True) - said


class Predicting(MAPPO):
    weight: float = option(0.1, "The weight of the prediction.", low=0)

    def __init__(self, env, group, *, bias=True, **options):
        super().__init__(env, group, **options)
        self.predict = nn.Linear(self.actor.hidden_width, 1, bias)

    def loss(self, minibatch):
        guess = self.predict(self.actor.hidden_features(minibatch))
        error = (guess - minibatch["next", self.group, "reward"]).square().squeeze(-1)
        term = self.weight * masked_mean(error, minibatch[self.group, "mask"])
        return super().loss(minibatch).set("loss_reward", term)


class Greedy(Algorithm):
    """The policy gradient of the next reward alone."""

    lr = 0.02

    def update(self, batch):
        self.step(batch.reshape(-1))
        return {"rows": batch.numel()}

    def loss(self, minibatch):
        mask, reward = acting(minibatch[self.group]), minibatch["next", self.group, "reward"]
        log_prob = self.actor.get_dist(minibatch).log_prob(minibatch[self.actor.sample_key])
        return TensorDict(loss_policy=-masked_mean(reward.squeeze(-1) * log_prob, mask))


class Shrinking(IQL):
    def loss(self, minibatch):
        size = self.actor.hidden_features(minibatch).square().mean()
        return super().loss(minibatch).set("loss_size", 0.01 * size)


class Scaled(Transform):
    def __init__(self, factor):
        super().__init__(in_keys=[("agents", "observation")], out_keys=[("agents", "observation")])
        self.factor = factor

    def _apply_transform(self, observation):
        return self.factor * observation

    def _reset(self, tensordict, tensordict_reset):
        return self._call(tensordict_reset)


class Repeat(Task):
    """Each of three steps pays `prize` for repeating a bit."""

    info_names = ("prize",)

    def __init__(self, num_envs, seed, device, prize=1.0, agents=2):
        super().__init__(num_envs, seed, device, agents=agents, observation=2, action=2)
        self.prize = prize

    def initial_state(self):
        return {"bit": self.integers(2, *self.team_shape)}

    def transition(self, state, action):
        reward = self.prize * (action == state["bit"])
        state["bit"] ^= self.integers(2, *self.team_shape)
        return reward, False, state["steps"] >= 3

    def observe(self, state):
        prize = self.prize + self.zeros(self.team_shape[0])
        return View(self.one_hot(state["bit"], 2), info={"prize": prize})


class Schedule(TrainerHookBase):
    """After each of its first `stages` iterations, lowers the prize and two hyper-parameters."""

    def __init__(self, stages=99):
        self.stages, self.stage = stages, 0

    def register(self, trainer, name):
        self.trainer = trainer
        trainer.register_op("post_steps", self.advance)
        trainer.register_op("post_steps_log", lambda batch: {"stage": self.stage})

    def advance(self):
        if self.stage < self.stages:
            self.stage += 1
            self.trainer.collector.env.set_parameters(prize=1 / (1 + self.stage))
            algorithm = self.trainer.optimization_stepper.algorithms["agents"]
            algorithm.entropy_coeff, algorithm.weight = 0.1 * self.stage, 0.1 / (1 + self.stage)

    def state_dict(self):
        return {"stage": self.stage}

    def load_state_dict(self, state):
        self.stage = state["stage"]


class Flat(Encoder):
    def forward(self, observation):
        return super().forward(observation).flatten()


class Misfit(Encoder):
    def forward(self, observation):
        return self.layer(observation[:, :1])


class Summing(nn.Module):
    def forward(self, features, mask):
        return features.sum(1)


class Narrow(Channel):
    def receive(self, features, place, inbox):
        return inbox.messages[..., :1]


class Unreduced(MAPPO):
    def loss(self, minibatch):
        return super().loss(minibatch).set("loss_more", torch.ones(3))


class Unnamed(Greedy):
    def loss(self, minibatch):
        return TensorDict(policy=super().loss(minibatch)["loss_policy"])


class Unsaveable(Schedule):
    def state_dict(self):
        return {"range": self.advance}


class Lopsided(Repeat):
    def transition(self, state, action):
        return action[:, 0], False, True


class Hide(Task):
    """The prey sees which of two places it is in, and the predator searches one."""

    def __init__(self, num_envs, seed, device, friendly=False):
        agents, self.sign = ["prey", "predator"], 1 if friendly else -1
        super().__init__(num_envs, seed, device, agents=agents, observation=2, action=2)

    def initial_state(self):
        return {"place": self.integers(2, self.team_shape[0])}

    def transition(self, state, action):
        found = (action[:, 1] == state["place"]).float()
        return torch.stack([self.sign * found, found], 1), True, False

    def observe(self, state):
        place = self.one_hot(state["place"], 2)
        return torch.stack([place, 0 * place], 1)


class Higher(Task):
    """For three steps, the one who names the higher of three numbers gains 1 from the other."""

    def __init__(self, num_envs, seed, device):
        super().__init__(num_envs, seed, device, agents=2, observation=1, action=3)

    def initial_state(self):
        return {}

    def transition(self, state, action):
        return (action - action.flip(1)).sign(), state["steps"] == 3, False

    def observe(self, state):
        return state["steps"].view(-1, 1, 1).expand(*self.team_shape, 1)


def ones(agents):
    return torch.ones(agents.shape)


def twos(agents):
    return [[2] * agents.shape[1]] * len(agents)


def one_number(agents):
    return 1


class Cue(Task):
    """Each of five steps pays for repeating a bit in every part of the action. At best, 10 in all.

    With `delay`, the bit is shown only at the first step, and paid for only at the last.
    """

    ACTIONS = (
        spaces.Discrete(2),
        spaces.Box(-1, 1, (1,)),
        spaces.MultiDiscrete([2, 3]),
        spaces.Dict(go=spaces.Discrete(2, start=-1), to=spaces.MultiBinary(2)),
        spaces.Dict(go=spaces.Box(-1, 1, (2,)), to=spaces.Box(-2, 2, ())),
        spaces.Dict(go=spaces.Discrete(2), to=spaces.Box(-1, 1, (1,))),
    )

    def __init__(self, num_envs, seed, device, scale=1, offset=0, ends=True, kind=0, delay=False):
        super().__init__(num_envs, seed, device, agents=2, observation=3, action=self.ACTIONS[kind])
        self.scale, self.offset, self.ends, self.delay = scale, offset, ends, delay

    def initial_state(self):
        return {"bit": self.integers(2, *self.team_shape)}

    def transition(self, state, action):
        parts = [action] if isinstance(action, torch.Tensor) else action.values()
        said = torch.cat([x.reshape(*self.team_shape, -1) > 0 for x in parts], -1)
        right, last = (said == state["bit"][..., None]).float().mean(-1), state["steps"] >= 5
        if self.delay:
            return 5 * right * last[:, None], last, False
        state["bit"] = self.integers(2, *self.team_shape)
        return self.scale * right + self.offset, last & self.ends, last & (not self.ends)

    def observe(self, state):
        hidden = (state["steps"] > 0) & self.delay
        return self.one_hot(state["bit"].masked_fill(hidden[:, None], 2), 3)
