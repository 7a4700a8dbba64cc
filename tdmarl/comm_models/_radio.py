"""What a link does to packets on their way: its range, its losses, its delay and its noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tdmarl._utils import Count, check_types
from tdmarl.errors import UsageError, check_range

MESSAGES = "on", "mute", "shuffle"
_LONGEST_DELAY = 100
_SEEDS, _WORD = 2**24, 2**32


@dataclass(frozen=True, kw_only=True)
class LinkConfig:
    """The radio link under a channel. By default it delivers every message at once, unchanged.

    Attributes:
        range: A message reaches the agents within this distance, in the env's units.
        bits: The most bits that one agent sends in a round, with keys and any position counted.
        loss: The probability that a message is lost, independently for each sender and listener.
        burst: The mean length of a run of losses, in steps. By default losses are independent.
        delay: The steps that a message takes, or [LOW,HIGH] to draw them for each message. By
            default 0, or 1 for dial with memory.
        noise: The standard deviation of the Gaussian noise that is added to each number sent.
        cost: The price of each message of a gated channel such as ic3net, in the reward's units.

    Examples:
        >>> from tdmarl import make_env
        >>> from tdmarl.comm_models import Actor, CommNet
        >>> env, link = make_env("tdmarl/goal_swap"), LinkConfig(bits=3, loss=0.2, delay=2)
        >>> actor = Actor(env, "agents", channel=CommNet(3), link=link, record=True)
        >>> actor(env.reset())["agents", "message", "agents"].abs().unique()
        tensor([1.])
    """

    range: float | None = None
    bits: Count | None = None
    loss: float = 0.0
    burst: float | None = None
    delay: int | list[int] | None = None
    noise: float = 0.0
    cost: float = 0.0

    def __post_init__(self) -> None:
        check_types(self, "link.")
        for name, low in {"range": 0, "bits": 1, "burst": 1, "noise": 0, "cost": 0}.items():
            check_range(f"link.{name}", getattr(self, name), low)
        check_range("link.loss", self.loss, 0, 1)
        if isinstance(self.delay, Sequence):
            vars(self)["delay"] = ends = list(self.delay)
            if len(ends) != 2 or ends[0] > ends[1]:
                raise UsageError(f"link.delay is {ends}; give a number of steps, or [LOW,HIGH]")
        for steps in self.delays:
            check_range("link.delay", steps, 0, _LONGEST_DELAY)
        if self.burst and self.loss < 1 and self.burst * (1 - self.loss) < self.loss - 1e-9:
            raise UsageError(
                f"with a link.loss of {self.loss:g}, a run of losses lasts at least "
                f"{self.loss / (1 - self.loss):.3g} steps on average; raise link.burst"
            )

    @property
    def delays(self) -> tuple[int, int]:
        """The shortest and the longest."""
        if isinstance(self.delay, list):
            return self.delay[0], self.delay[1]
        return self.delay or 0, self.delay or 0


class Air(NamedTuple):
    """What decides which packets arrive at a step. An entry that the link doesn't need is `None`.

    Attributes:
        here: `[*B, N, axes]`, the listeners' positions.
        there: `[*B, M, axes]`, the senders'.
        seed: `[*B, N]`, each listener's random number, from which its losses follow.
        lost: `[*B, N, M]`, the losses themselves, if they come in bursts.
    """

    here: Tensor | None = None
    there: Tensor | None = None
    seed: Tensor | None = None
    lost: Tensor | None = None


class Radio(nn.Module):
    """The settings of a `LinkConfig` as attributes, which hooks may change, and their effects.

    Attributes:
        messages: one of `MESSAGES`. An evaluation may remove messages, or swap them between envs.
    """

    def __init__(self) -> None:
        super().__init__()
        self.messages = "on"

    def tune(self, settings: LinkConfig) -> None:
        self.range, self.bits, self.loss = settings.range, settings.bits, settings.loss
        self.burst, self.noise, self.cost = settings.burst, settings.noise, settings.cost
        self.shortest_delay, self.longest_delay = settings.delays

    @property
    def settings(self) -> LinkConfig:
        low, high = self.shortest_delay, self.longest_delay
        names = "range", "bits", "loss", "burst", "noise", "cost"
        own = {name: getattr(self, name) for name in names}
        return LinkConfig(**own, delay=low if low == high else [low, high])

    @property
    def reaches_all(self) -> bool:
        """Whether all listeners get the same packets."""
        return self.range is None and not self.loss and self.messages == "on"

    def delay_for(self, uniform: Tensor) -> Tensor:
        choices = self.longest_delay - self.shortest_delay + 1
        return self.shortest_delay + (uniform * choices).floor().clamp(max=choices - 1)

    def bursts(self, seed: Tensor, senders: int, before: Tensor | None, goes_on: Tensor) -> Tensor:
        """`[*B, N, M]`: the pairs that lose their packet, by Gilbert's two-state Markov chain.

        `before` has the losses of the previous step. It counts where `goes_on` holds.
        """
        assert self.burst is not None
        uniform = _uniform(seed[..., None], torch.arange(senders, device=seed.device))
        if before is None or self.loss == 1:
            return uniform < self.loss
        stays, starts = 1 - 1 / self.burst, self.loss / (self.burst * (1 - self.loss))
        lost = (before & (uniform < stays)) | (~before & (uniform < starts))
        return (goes_on & lost) | (~goes_on & (uniform < self.loss))

    def between_all(self, air: Air, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """Of `pairs`, `[*B, N, M]`: those that are in range, and those whose packet arrives."""
        here, there, seed, lost = air
        return self._fate(
            pairs,
            None if here is None else here.unsqueeze(-2),
            None if there is None else there.unsqueeze(-3),
            None if seed is None else seed[..., None],
            torch.arange(pairs.shape[-1], device=pairs.device),
            lost,
        )

    def along(
        self, air: Air, target: Tensor, source: Tensor, senders: int
    ) -> tuple[Tensor, Tensor]:
        """Likewise for edges, whose ends count the listeners and the senders of all rows."""
        here, there, seed, lost = air
        return self._fate(
            torch.ones_like(target, dtype=torch.bool),
            None if here is None else here.flatten(0, -2)[target],
            None if there is None else there.flatten(0, -2)[source],
            None if seed is None else seed.flatten()[target],
            slot := source % senders,
            None if lost is None else lost.flatten(0, -2)[target, slot],
        )

    def _fate(
        self,
        pairs: Tensor,
        here: Tensor | None,
        there: Tensor | None,
        seed: Tensor | None,
        slot: Tensor,
        lost: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        if here is not None and there is not None and self.range is not None:
            pairs = pairs & (squared_distance(here, there) <= self.range**2)
        if self.messages == "mute":
            return pairs, torch.zeros_like(pairs)
        if lost is None and seed is not None:
            lost = _uniform(seed, slot) < self.loss
        return pairs, pairs if lost is None else pairs & ~lost


def squared_distance(here: Tensor, there: Tensor) -> Tensor:
    """One axis at a time, so that ties are exact and no `[N, M, axes]` tensor is made."""
    first, *rest = (
        (a - b).square() for a, b in zip(here.unbind(-1), there.unbind(-1), strict=True)
    )
    return sum(rest, first)


def _uniform(seed: Tensor, slot: Tensor) -> Tensor:
    """A number in [0, 1) for each listener's seed and sender's slot.

    It is a hash, so a row stores one draw for each listener and not one for each pair.
    """
    return (_mixed((_mixed((seed * _SEEDS).long()) + slot) & (_WORD - 1)) >> 8) / _SEEDS


def _mixed(word: Tensor) -> Tensor:
    for _ in range(2):
        word = ((word >> 16) ^ word) * 0x45D9F3B & (_WORD - 1)
    return (word >> 16) ^ word
