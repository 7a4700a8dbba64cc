"""Independent soft actor-critic."""

from tdmarl.algorithms._masac import MASAC


class ISAC(MASAC):
    """`MASAC` with critics that see only each agent's own observation and action."""

    central = False
    lean = True
