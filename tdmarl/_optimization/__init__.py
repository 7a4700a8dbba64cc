"""Taking optimiser steps for algorithms: in any of the engine's ways, and on any number of ranks.

An algorithm says what its loss is, and which minibatches to train on. This package does the rest.
"""

from tdmarl._compile import Program, stage, staged
from tdmarl._optimization.adam import is_plain_adam
from tdmarl._optimization.groups import TIED, Step, StepHooks, TiedGroups, tie
from tdmarl._optimization.rounds import replay_round
from tdmarl._optimization.step import Logged, checked_terms
from tdmarl._ranks import totals as totals_over_ranks
from tdmarl.data import Draw

__all__ = [
    "TIED",
    "Draw",
    "Logged",
    "Program",
    "Step",
    "StepHooks",
    "TiedGroups",
    "checked_terms",
    "is_plain_adam",
    "replay_round",
    "stage",
    "staged",
    "tie",
    "totals_over_ranks",
]
