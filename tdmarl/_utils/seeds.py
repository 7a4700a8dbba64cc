"""Seeds for the global generators."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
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


def generator_states(device: torch.device | None) -> list[tuple[torch.Generator, Tensor]]:
    """Those of torch's global generators that code on `device` draws from."""
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index or 0])
    return [(generator, generator.get_state()) for generator in generators]


def set_generator_states(states: list[tuple[torch.Generator, Tensor]]) -> None:
    for generator, state in states:
        generator.set_state(state)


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
