"""MAPPO with two asynchronous workers in child processes. V-trace corrects for their lag.

Usage: python recipes/workers_in_processes.py [FRAMES]
"""

import sys
from functools import partial

import torch

import tdmarl
from tdmarl import keys
from tdmarl.collectors import WorkerCollector, minibatches
from tdmarl.comm_models import Actor, Concat, Critic
from tdmarl.losses import MAPPOLoss
from tdmarl.trainers import evaluate


def main(frames: int) -> None:
    torch.manual_seed(0)
    create_env = partial(tdmarl.make_env, "tdmarl/goal_swap")
    env = create_env(num_envs=256, seed=1)
    actor = Actor(env, "agents", channel=Concat())
    loss = MAPPOLoss(actor, Critic(env, "agents"), "agents")
    optimizer = torch.optim.Adam(loss.parameters(), lr=2e-3)

    collector = WorkerCollector(
        create_env,
        actor,
        workers=2,
        sync=False,
        num_envs=256,
        frames_per_batch=4096,
        total_frames=frames,
    )
    for batch in collector:  # the weights go out by themselves
        for minibatch in minibatches(loss.compute_advantages(batch), size=512, epochs=4):
            terms = loss(minibatch)
            optimizer.zero_grad()
            (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
            optimizer.step()
    collector.shutdown()

    print(f"the last batch's lag: {batch[keys.POLICY_LAG].max()}")
    print(f"evaluation: {evaluate(env, actor, episodes=1024)['return']:.2f}")


if __name__ == "__main__":  # each worker imports this file
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200_000)
