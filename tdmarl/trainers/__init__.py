"""Training in TorchRL's `Trainer`: steppers, hooks, the config, runs and evaluation."""

from tdmarl.analysis import evaluate
from tdmarl.config import Config, EvalConfig, ReplayConfig, StopConfig
from tdmarl.runs import export_run, load_run
from tdmarl.trainers._learner import Learner
from tdmarl.trainers._metrics import Metrics
from tdmarl.trainers._off_policy import ReplayLearner, ReplayStepper
from tdmarl.trainers._on_policy import PPOStepper
from tdmarl.trainers._plan import plan
from tdmarl.trainers._schedule import StopAfter, StopAtReturn, StopOnConvergence, TrainEvery
from tdmarl.trainers._train import create_seeds as create_seeds
from tdmarl.trainers._train import resume, train
from tdmarl.trainers._train import was_paused as was_paused

__all__ = [
    "Config",
    "EvalConfig",
    "Learner",
    "Metrics",
    "PPOStepper",
    "ReplayConfig",
    "ReplayLearner",
    "ReplayStepper",
    "StopAfter",
    "StopAtReturn",
    "StopConfig",
    "StopOnConvergence",
    "TrainEvery",
    "evaluate",
    "export_run",
    "load_run",
    "plan",
    "resume",
    "train",
]
