"""PPO on VMAS from stock TorchRL parts: the speed a user has without tdmarl.

Usage: stock_torchrl.py {spread,navigation}. The last line printed is JSON.
The rate counts collection and training, and leaves out the first batch.
"""

import argparse
import json
import time

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, set_composite_lp_aggregate
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from torchrl.envs import VmasEnv
from torchrl.modules import MultiAgentMLP, ProbabilisticActor, TanhNormal
from torchrl.objectives.multiagent import MAPPOLoss
from workloads import AGENTS, EPOCHS, LR, WIDTH, Workload, parse

OBSERVATION, VALUE = ("agents", "observation"), ("agents", "state_value")


def network(env: VmasEnv, outputs: int, central: bool = False) -> MultiAgentMLP:
    inputs = env.observation_spec[OBSERVATION].shape[-1]
    return MultiAgentMLP(
        inputs,
        outputs,
        AGENTS,
        centralized=central,
        share_params=True,
        depth=2,
        num_cells=WIDTH,
        activation_class=torch.nn.Tanh,
        device=env.device,
    )


def make_actor(env: VmasEnv, continuous: bool) -> ProbabilisticActor:
    spec = env.full_action_spec_unbatched[env.action_key]
    if continuous:
        keys = [("agents", "loc"), ("agents", "scale")]
        body = torch.nn.Sequential(network(env, 2 * spec.shape[-1]), NormalParamExtractor())
        distribution, options = TanhNormal, {"low": spec.space.low, "high": spec.space.high}
    else:
        keys = [("agents", "logits")]
        body = network(env, spec.space.n)
        distribution, options = torch.distributions.Categorical, {}
    return ProbabilisticActor(
        TensorDictModule(body, [OBSERVATION], keys),
        in_keys=keys,
        out_keys=[env.action_key],
        distribution_class=distribution,
        distribution_kwargs=options,
        return_log_prob=True,
    )


def env_steps_per_second(work: Workload) -> float:
    env = VmasEnv(
        work.scenario,
        num_envs=work.envs,
        device=work.device,
        max_steps=work.episode_limit,
        continuous_actions=work.continuous,
        seed=work.seed,
        n_agents=AGENTS,
    )
    actor = make_actor(env, work.continuous)
    critic = TensorDictModule(network(env, 1, work.central_critic), [OBSERVATION], [VALUE])
    loss = MAPPOLoss(actor, critic, entropy_coeff=1e-4)
    loss.set_keys(reward=env.reward_key, action=env.action_key, value=VALUE)
    loss.make_value_estimator(gamma=0.99, lmbda=0.9)
    optimizer = torch.optim.Adam(loss.parameters(), LR)
    frames = work.batch
    collector = Collector(
        env,
        actor,
        frames_per_batch=frames,
        total_frames=frames * work.batches,
        auto_register_policy_transforms=False,
    )
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(frames, device=work.device),
        sampler=SamplerWithoutReplacement(),
        batch_size=work.minibatch,
    )
    finished = []
    for batch in collector:
        with torch.no_grad():
            loss.value_estimator(
                batch,
                params=loss.critic_network_params,
                target_params=loss.target_critic_network_params,
            )
        buffer.extend(batch.reshape(-1))
        for _ in range(EPOCHS * frames // work.minibatch):
            terms = loss(buffer.sample())
            (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
            torch.nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        collector.update_policy_weights_()
        finished.append(time.perf_counter())
    return frames * (work.batches - 1) / (finished[-1] - finished[0])


if __name__ == "__main__":
    set_composite_lp_aggregate(False).set()
    torch.manual_seed(0)
    rate = env_steps_per_second(parse(argparse.ArgumentParser())[0])
    print(json.dumps({"env_steps_per_second": rate}))
