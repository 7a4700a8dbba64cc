"""Independent soft actor-critic."""

from tdmarl.algorithms._masac import MASAC


class ISAC(MASAC):
    """`MASAC` with critics that see only each agent's own observation and action.

    Examples:
        >>> from tdmarl import make_env
        >>> from tdmarl.collectors import Collector
        >>> env = make_env("tdmarl/two_step", num_envs=4)
        >>> algorithm = ISAC(env, "agents", replay_ratio=1, minibatch=8)
        >>> batch = next(iter(Collector(env, algorithm.actor, frames_per_batch=16)))
        >>> algorithm.update(batch)["updates"]
        2
    """

    central = False
    lean = True
