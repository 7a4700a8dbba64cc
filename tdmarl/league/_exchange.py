"""Policies that share a row, and hear each other where their channels fit."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdmarl.comm_models import Pass


class Party(NamedTuple):
    """A policy's pass, and by group the slots `[*B, N]` that it plays."""

    team: Pass
    plays: Mapping[str, Tensor]


def exchange(parties: Sequence[Party]) -> None:
    """Run the passes in step. In each round, each hears what the others send for their slots."""
    for party in parties:
        party.team.start()
    for number in range(-1, max(party.team.rounds for party in parties)):
        spoken = [party.team.speak(number) for party in parties]
        on_air: dict[Any, Tensor] = {}
        for party, packets in zip(parties, spoken, strict=True):
            for link, own in packets.items():
                if (plays := party.plays.get(link.sender)) is not None:
                    before = on_air.get(link.protocol, torch.zeros_like(own))
                    on_air[link.protocol] = own.where(plays[..., None], before)
        for party, packets in zip(parties, spoken, strict=True):
            party.team.overhear(
                {link: on_air.get(link.protocol, own * 0) for link, own in packets.items()}
            )
            party.team.listen(number)
