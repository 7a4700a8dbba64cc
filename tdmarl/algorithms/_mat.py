"""The multi-agent transformer. Wen et al., "MARL is a Sequence Modeling Problem", 2022."""

from tdmarl.algorithms._mappo import MAPPO
from tdmarl.algorithms._option import option
from tdmarl.comm_models import Actor, TransformerActor


class MAT(MAPPO):
    """PPO for a group whose agents choose in turn, each knowing the actions before its own.

    The policy is central: it needs all of the group's observations at execution too.

    It departs from the paper in three ways. The critic is a network of its own, as `MAPPO`'s, and
    not a head of the encoder. Each agent has its own advantage, which is the team's if rewards are
    shared. And the decoder has one attention, from each agent to the encodings and actions of those
    before it, in the place of two over shifted actions, so that an empty slot has no effect.
    """

    blocks: int = option(1, "The layers of the transformer's encoder and decoder.", 1, fixed=True)
    heads: int = option(1, "The transformer's attention heads.", 1, fixed=True)

    lean = True

    def build_actor(self) -> Actor:
        sizes = {"blocks": self.blocks, "heads": self.heads}
        return TransformerActor(self.env, self.group, **sizes, **self.actor_options)
