"""Seeds for the global generators."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch
from torchrl.checkpoint import GlobalRNGState


def derived_seed(seed: int, purpose: object) -> int:
    """A hash, so that runs with neighbouring seeds share no env, nor a run with its evaluation."""
    words = [seed] if purpose == "training" else [seed, *str(purpose).encode()]
    return int(np.random.SeedSequence(words).generate_state(1)[0]) // 2


def or_random(seed: int | None) -> int:
    return int(torch.randint(2**31, (), device="cpu")) if seed is None else seed


def seed_everything(seed: int) -> None:
    """Not GPUs that aren't in use: `torch.manual_seed` would seed them later, behind our back."""
    for set_seed in (torch.default_generator.manual_seed, np.random.seed, random.seed):
        set_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


def default_generator(device: torch.device | None) -> torch.Generator:
    """The one of torch's global generators that code on `device` draws from."""
    if device is None or device.type != "cuda":
        return torch.default_generator
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]


@contextlib.contextmanager
def own_randomness(seed: int) -> Iterator[None]:
    """Seeds the global generators, and puts them back as they were."""
    streams = GlobalRNGState()
    before = streams.state_dict()
    seed_everything(seed)
    try:
        yield
    finally:
        streams.load_state_dict(before)
