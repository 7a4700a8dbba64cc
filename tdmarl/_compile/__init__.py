"""Running a function of tensors: compiled, as a CUDA graph, or for many runs at once.

Dynamo can't follow VMAS, and would check hundreds of guards at each call. So a `Step`'s function
runs once on real tensors while `Tracer` records its operators, and Python is out of the loop from
then on. `step.py` is the place to start reading.
"""

from tdmarl._compile.code import check_compiler, has_compiler
from tdmarl._compile.foreign import Foreign
from tdmarl._compile.graph import Entries, Graph
from tdmarl._compile.parts import Parts
from tdmarl._compile.programs import Program, run, stage, staged
from tdmarl._compile.rewrites import Rewrites
from tdmarl._compile.rollout import Rollout
from tdmarl._compile.speed import Mode, Speed
from tdmarl._compile.step import Outcome, Step, fall_back
from tdmarl._compile.together import run_together
from tdmarl._compile.tracer import NotNow, Tracer, Untraceable, active_tracer, require

__all__ = [
    "Entries",
    "Foreign",
    "Graph",
    "Mode",
    "NotNow",
    "Outcome",
    "Parts",
    "Program",
    "Rewrites",
    "Rollout",
    "Speed",
    "Step",
    "Tracer",
    "Untraceable",
    "active_tracer",
    "check_compiler",
    "fall_back",
    "has_compiler",
    "require",
    "run",
    "run_together",
    "stage",
    "staged",
]
