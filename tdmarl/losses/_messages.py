"""Training messages on the reward of their sender."""

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdmarl import keys
from tdmarl.comm_models import Actor, Pass
from tdmarl.losses import _ppo
from tdmarl.masks import acting, blank, flag, groups_in, living


def message_gain(
    sender: Actor, rows: TensorDictBase, advantage: Tensor, clip_epsilon: float
) -> Tensor:
    """`[*B, N]`, whose gradient is that of each sender's PPO objective for its listeners' actions.

    That is `A_i ∇ Σ_j ratio_j`, through the message of agent `i` alone, with each ratio clipped
    as PPO does for the sign of `A_i` (Blumenkamp and Prorok, 2020). A channel's own draws, such as
    a gate, get `A_i ∇ log p`. The values mean nothing.

    Args:
        sender: an actor that has `listeners`.
        rows: stored rows.
        advantage: `[*B, N]`, with zeros where a sender doesn't act.
        clip_epsilon: how far a probability ratio may move from 1 with a gain.
    """
    rows, listeners = _as_played(rows), list(sender.listeners.values())
    spoken = Pass(listeners, rows, writes=False)
    spoken.outputs()
    terms = [x for link, x in spoken.choices() if link.sender == sender.group]
    probed = Pass(listeners, rows, writes=False, probes=True)
    if links := [link for link, _ in spoken.messages() if link.sender == sender.group]:
        with torch.enable_grad():
            ratios = _ratios(listeners, probed.outputs(), rows)
            probes = [probe for link in links for probe in probed.probes[link]]
            limited = ratios.clamp(max=1 + clip_epsilon), ratios.clamp(min=1 - clip_epsilon)
            slopes = [
                iter(torch.autograd.grad(x.sum(), probes, None, True, materialize_grads=True))
                for x in limited
            ]
        for link, messages in (x for x in spoken.messages() if x[0] in links):
            up, down = (probed.joined([next(x) for _ in probed.probes[link]]) for x in slopes)
            terms.append((up.where(advantage[..., None] > 0, down) * messages).sum(-1))
    total = sum(terms, torch.zeros_like(advantage))
    return advantage * (total - total.detach())


def _ratios(listeners: Sequence[Actor], outputs: dict[str, Tensor], rows: TensorDictBase) -> Tensor:
    """`[*B, all their slots]`, with 1 where one doesn't act."""
    found = []
    for actor in listeners:
        agents = rows.get(actor.group)
        dist, acts = actor.distribution(outputs[actor.group], agents), acting(agents)
        now = dist.log_prob(blank(rows.get(actor.sample_key), acts))
        found.append(blank(now - agents.get(keys.LOG_PROB).view_as(now), acts))
    return _ppo.limited(torch.cat(found, -1)).exp()


def _as_played(rows: TensorDictBase) -> TensorDictBase:
    """A fixed actor has lost its mask, but its actions count here."""
    rows = rows.copy()
    for agents in map(rows.get, groups_in(rows)):
        if keys.FIXED in agents and keys.MASK in agents:
            played = agents.get(keys.FIXED) & ~flag(agents, keys.SILENT) & living(agents)
            agents.set(keys.MASK, agents.get(keys.MASK) | played)
    return rows
