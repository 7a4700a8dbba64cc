"""Taking optimiser steps for algorithms: in any of the engine's ways, and on any number of ranks.

An algorithm says what its loss is, and which minibatches to train on. This package does the rest.
"""

from tdmarl._compile import Program, stage, staged
from tdmarl._optimization.adam import is_plain_adam
from tdmarl._optimization.groups import TIED, Step, StepHooks, TiedGroups, tie
from tdmarl._optimization.step import Logged, checked_terms

__all__ = [
    "TIED",
    "Logged",
    "Program",
    "Step",
    "StepHooks",
    "TiedGroups",
    "checked_terms",
    "is_plain_adam",
    "stage",
    "staged",
    "tie",
]
