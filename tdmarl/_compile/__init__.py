"""Tracing eager tensor code into one graph, and compiling that with Inductor.

Dynamo can't follow VMAS, and would check hundreds of guards at each call. So the code runs once on
real tensors while `Tracer` records its operators. Python is out of the loop from then on, and the
caller must know when a trace still holds.
"""

from tdmarl._compile.attributes import is_off
from tdmarl._compile.coroutines import Lockstep, lockstep
from tdmarl._compile.cuda import Replayed, can_replay
from tdmarl._compile.function import Compiled, fall_back
from tdmarl._compile.loop import Loop
from tdmarl._compile.program import Program, check_compiler
from tdmarl._compile.rewrites import Rewrites
from tdmarl._compile.rows import flat, put, written
from tdmarl._compile.speed import Speed
from tdmarl._compile.tracer import Tracer, Untraceable, is_tracing, require

__all__ = [
    "Compiled",
    "Lockstep",
    "Loop",
    "Program",
    "Replayed",
    "Rewrites",
    "Speed",
    "Tracer",
    "Untraceable",
    "can_replay",
    "check_compiler",
    "fall_back",
    "flat",
    "is_off",
    "is_tracing",
    "lockstep",
    "put",
    "require",
    "written",
]
