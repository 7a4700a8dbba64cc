"""Seeds for the global generators."""

import random

import numpy as np
import torch


def derived_seed(seed: int, purpose: object) -> int:
    """A hash, so that runs with neighbouring seeds share no env, nor a run with its evaluation."""
    words = [seed] if purpose == "training" else [seed, *str(purpose).encode()]
    return int(np.random.SeedSequence(words).generate_state(1)[0]) // 2


def or_random(seed: int | None) -> int:
    return int(torch.randint(2**31, (), device="cpu")) if seed is None else seed


def seed_everything(seed: int) -> None:
    for set_seed in (torch.manual_seed, np.random.seed, random.seed):
        set_seed(seed)
