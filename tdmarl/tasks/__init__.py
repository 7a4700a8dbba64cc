"""Batched torch envs: `Task`, and the small ones with known answers of `"tdmarl/NAME"`."""

from tdmarl.tasks._coverage import Coverage
from tdmarl.tasks._goal_swap import GoalSwap
from tdmarl.tasks._levers import Levers
from tdmarl.tasks._lifeboat import Lifeboat
from tdmarl.tasks._switch_riddle import SwitchRiddle
from tdmarl.tasks._task import Task, View
from tdmarl.tasks._traffic_junction import TrafficJunction
from tdmarl.tasks._two_step import TwoStep

__all__ = [
    "Coverage",
    "GoalSwap",
    "Levers",
    "Lifeboat",
    "SwitchRiddle",
    "Task",
    "TrafficJunction",
    "TwoStep",
    "View",
]
