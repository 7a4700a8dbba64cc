"""Independent DDPG."""

from tdmarl.algorithms._maddpg import MADDPG


class IDDPG(MADDPG):
    """`MADDPG` with critics that see only each agent's own observation and action."""

    central = False
    lean = True
