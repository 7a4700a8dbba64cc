"""IPPO. de Witt et al., 2020."""

from tdmarl.algorithms._mappo import MAPPO


class IPPO(MAPPO):
    """`MAPPO` with a local critic, which sees each agent's own observation alone."""

    central = False
    lean = True
