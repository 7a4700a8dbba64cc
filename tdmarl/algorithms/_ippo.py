"""IPPO. de Witt et al., 2020."""

from tdmarl.algorithms._mappo import MAPPO


class IPPO(MAPPO):
    """`MAPPO` with a local critic, which sees each agent's own observation alone.

    Examples:
        >>> from tdmarl import make_env
        >>> from tdmarl.collectors import Collector
        >>> env = make_env("tdmarl/two_step", num_envs=4)
        >>> algorithm = IPPO(env, "agents", epochs=1, minibatch=8)
        >>> batch = next(iter(Collector(env, algorithm.actor, frames_per_batch=16)))
        >>> algorithm.update(batch)["updates"]
        2
    """

    central = False
    lean = True
