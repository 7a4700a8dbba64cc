"""A random stream of its own for each simulator that draws from the global generators."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from tdmarl._utils import restore_generator


class RandomStream:
    """Within `active()`, the global generators hold this stream.

    VMAS swaps generators too, but all its envs share one state, it leaves CUDA's generator out,
    and an exception skips the swap back.
    """

    def __init__(self, device: torch.device, seed: int) -> None:
        self._cuda = device if device.type == "cuda" else None
        self.seed(seed)

    def seed(self, seed: int) -> None:
        """Start the stream as VMAS's `reset(seed=seed)` would."""
        self._state = [
            torch.Generator().manual_seed(seed).get_state(),
            np.random.RandomState(seed).get_state(),
            random.Random(seed).getstate(),
        ]
        if self._cuda is not None:
            self._state.append(torch.Generator(self._cuda).manual_seed(seed).get_state())

    def state(self) -> list[Any]:
        return self._state

    def load(self, state: list[Any]) -> None:
        self._state = [state[0].cpu(), *state[1:3]]
        if self._cuda is not None:
            restore_generator(generator := torch.Generator(self._cuda), state[3 % len(state)])
            self._state.append(generator.get_state())

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """For calls to the simulator."""
        with self.borrowed():
            self._set(self._state)
            try:
                yield
            finally:
                self._state = self._get()

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """The global generators may be used within this. They are put back afterwards."""
        callers, has_gradients = self._get(), torch.is_grad_enabled()
        try:
            # Snapshots need the version counters that inference tensors lack.
            with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
                yield
        finally:
            self._set(callers)

    def seed_globals(self, seed: int) -> None:
        """Seed the borrowed generators. The stream itself stays where it is."""
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        if self._cuda is not None:
            state = torch.Generator(self._cuda).manual_seed(seed).get_state()
            torch.cuda.set_rng_state(state, self._cuda)

    def _get(self) -> list[Any]:
        on_cuda = [] if self._cuda is None else [torch.cuda.get_rng_state(self._cuda)]
        return [torch.get_rng_state(), np.random.get_state(), random.getstate(), *on_cuda]

    def _set(self, state: list[Any]) -> None:
        torch.set_rng_state(state[0])
        name, words, *rest = state[1]
        np.random.set_state((name, words.tolist(), *rest))  # a list is read 15 times as fast
        random.setstate(state[2])
        if self._cuda is not None:
            torch.cuda.set_rng_state(state[3], self._cuda)
