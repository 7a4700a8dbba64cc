"""The policy of a whole team."""

import copy
from collections.abc import Iterable, Sequence

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torch.distributions import Distribution

from tdmarl.comm_models._actor import Actor, act, distributions
from tdmarl.comm_models._local import LocalAgent
from tdmarl.errors import UsageError, check_choice


class SuperAgent(TensorDictModuleBase):
    """Runs the actors of several groups in one pass: all encode, then exchange, then decode.

    Args:
        actors: one for each group. They may come from different runs, if their channels fit.

    Attributes:
        actors: by group.

    Examples:
        >>> from tdmarl import make_env
        >>> from tdmarl.comm_models import CommNet
        >>> env = make_env("vmas/simple_tag", num_envs=2)
        >>> hunters, prey = Actor(env, "adversary"), Actor(env, "agents")
        >>> prey.listen_to(hunters, CommNet(), differentiable=False)
        >>> env.rollout(3, SuperAgent([hunters, prey]))["agents", "action"].shape
        torch.Size([2, 3, 1, 2])
    """

    fixed_groups: Sequence[str] = ()

    def __init__(self, actors: Iterable[Actor]) -> None:
        super().__init__()
        listed = list(actors)
        self.actors = {actor.group: actor for actor in listed}
        if len(self.actors) < len(listed):
            raise UsageError("two actors are for one group; give each group one")
        self._relink()
        self.parts = nn.ModuleList(self.actors.values())
        self.in_keys = [key for actor in listed for key in actor.in_keys]
        self.out_keys = [key for actor in listed for key in actor.out_keys]

    def _relink(self) -> None:
        """Actors that heard others in their own teams are replaced by views that hear this one."""
        pairs = [(a, g, old) for a in self.actors.values() for g, old in a.senders.items()]
        for actor, group, old in pairs:
            if (new := self.actors.get(group)) is None:
                raise UsageError(f"group {actor.group!r} hears {group!r}; add that actor too")
            if new.hidden_width != old.hidden_width:
                raise UsageError(
                    f"group {actor.group!r} hears {old.hidden_width} features of {group!r}, and "
                    f"that actor has {new.hidden_width}; train both with the same last hidden size"
                )
        if any(self.actors[group] is not old for _, group, old in pairs):
            self.actors = {group: copy.copy(actor) for group, actor in self.actors.items()}
            for actor in self.actors.values():
                actor.senders = {group: self.actors[group] for group in actor.senders}

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return act(list(self.actors.values()), tensordict)

    @property
    def is_stochastic(self) -> bool:
        """Whether some group has learnt a distribution over actions, and not only added noise."""
        return any(actor.is_stochastic for actor in self.actors.values())

    def get_dists(self, tensordict: TensorDictBase) -> dict[str, Distribution]:
        """Each actor's `get_dist` by group, from one pass. `MAPPOLoss` takes one as `dist`."""
        return distributions(self.actors.values(), tensordict)

    def local(self, group: str, slot: int) -> LocalAgent:
        """The part of one agent, to run on its own."""
        check_choice("group", group, self.actors)
        links = [link for actor in self.actors.values() for link in actor.links]
        return LocalAgent(self.actors[group], slot, links)
