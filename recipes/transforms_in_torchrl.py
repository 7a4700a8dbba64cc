"""tdmarl's transforms in a plain TorchRL project: the env, collector and buffer are TorchRL's.

Usage: python recipes/transforms_in_torchrl.py [FRAMES]
"""

import sys

from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import Compose, TransformedEnv, VmasEnv, check_env_specs

from tdmarl.transforms import (
    AddAgentIndex,
    ClipReward,
    DropAgents,
    EpisodeReturns,
    NormalizeObservation,
    ShareReward,
)

FRAMES = int(sys.argv[1]) if len(sys.argv) > 1 else 12_800

env = TransformedEnv(
    VmasEnv("navigation", num_envs=32, max_steps=10, seed=0, n_agents=4),
    Compose(
        DropAgents(p=0.3, seed=0),  # teams of 1 to 4
        NormalizeObservation(),  # by the agents that are there
        AddAgentIndex(),
        ShareReward("mean", own_weight=0.5),
        EpisodeReturns(),  # of the env's own rewards, though it stands after the sharing
    ),
)
check_env_specs(env)

# The buffer stores rewards as they came, and clips those of each sample.
buffer = ReplayBuffer(storage=LazyTensorStorage(FRAMES), transform=ClipReward(-0.1, 0.1))
for batch in Collector(env, frames_per_batch=320, total_frames=max(1, FRAMES // 320) * 320):
    buffer.extend(batch.reshape(-1))
    returns = batch["next", "team_return"][batch["next", "done"]]

sample = buffer.sample(256)
print(f"{sample['agents', 'alive'].sum(-1).float().mean():.1f} agents in a row, on average")
print(f"largest reward in a sample: {sample['next', 'agents', 'reward'].abs().max():.2f}")
print(f"evaluation: {returns.mean():.2f} for a team that acts at random")
