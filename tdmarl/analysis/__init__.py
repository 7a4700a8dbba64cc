"""Looking at envs and policies: checks, evaluation, plots and video."""

from tdmarl.analysis._check import Findings as Findings
from tdmarl.analysis._check import check as check
from tdmarl.analysis._evaluate import evaluate
from tdmarl.analysis._plots import plot_attention as plot_attention
from tdmarl.analysis._plots import plot_curves as plot_curves
from tdmarl.analysis._video import checked_video as checked_video
from tdmarl.analysis._video import write_video as write_video

__all__ = ["evaluate"]
