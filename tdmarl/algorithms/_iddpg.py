"""Independent DDPG."""

from tdmarl.algorithms._maddpg import MADDPG


class IDDPG(MADDPG):
    """`MADDPG` with critics that see only each agent's own observation and action.

    Examples:
        >>> from tdmarl import make_env
        >>> from tdmarl.collectors import Collector
        >>> env = make_env("vmas/simple", num_envs=4)
        >>> algorithm = IDDPG(env, "agents", replay_ratio=1, minibatch=8)
        >>> batch = next(iter(Collector(env, algorithm.actor, frames_per_batch=16)))
        >>> algorithm.update(batch)["updates"]
        2
    """

    central = False
    lean = True
