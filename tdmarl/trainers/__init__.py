"""Training in TorchRL's `Trainer`: a stepper, hooks, the config, runs and evaluation."""

from tdmarl.trainers._config import BatchConfig, Config
from tdmarl.trainers._evaluate import evaluate
from tdmarl.trainers._metrics import Metrics
from tdmarl.trainers._stepper import Learner, PPOStepper
from tdmarl.trainers._train import load_run, train

__all__ = [
    "BatchConfig",
    "Config",
    "Learner",
    "Metrics",
    "PPOStepper",
    "evaluate",
    "load_run",
    "train",
]
