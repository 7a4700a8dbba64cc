"""How to read what an env gives, where its spaces don't say."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tdmarl._utils.envs import attribute_of
from tdmarl._utils.types import Count, check_types
from tdmarl.errors import UsageError, check_choice, check_range


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How an env is read. What is left open is assumed, as tdmarl check and tdmarl plan print.

    Attributes:
        byte_max: Divide uint8 entries by this. By default by the upper bounds of their space.
        channels: Where an image's channels are. By default the two equal sides of a square image
            are its height and width; otherwise channels are last, unless the first dimension is
            the smallest.
        position: Where in its raw observation an agent's position starts, for the graph channel
            and for link.range.
            VMAS, MPE and the built-in tasks need none.
        action_mask: Whether the env gives action masks. By default they are obeyed whenever they
            come; false ignores them.
        team: Whether a Gymnasium env's Tuple or Dict spaces have an entry for each agent. By
            default if its n_agents says so, or if it gives a reward for each.
        drop: Entries of the observation to leave out, such as [mission]; a.b is nested.
        max_entities: The size that Sequence and Graph observations are padded to.
        max_edges: The same for a Graph's edges. By default 4 times max_entities.
        reward_weights: For a reward that is a vector, the weight of each objective.
        team_reward: Each agent gets the team's one reward. Also report it counted once, as
            return_once.
        version: Of the rules for what is left open. A run of format 1 keeps version 1.

    Examples:
        >>> from tdmarl import make_env
        >>> make_env("gym/CartPole-v1", reading=Reading(action_mask=True)).reset()[
        ...     "agents", "action_mask"
        ... ].tolist()
        [[[True, True]]]
    """

    byte_max: float | None = None
    channels: Literal["auto", "first", "last"] = "auto"
    position: Count | None = None
    action_mask: bool | None = None
    team: bool | None = None
    drop: list[str] = field(default_factory=list)
    max_entities: Count | None = None
    max_edges: Count | None = None
    reward_weights: list[float] | None = None
    team_reward: bool = False
    version: Count = 2

    def __post_init__(self) -> None:
        check_types(self, "reading.")
        check_range("reading.byte_max", self.byte_max, 1, 255)
        check_range("reading.position", self.position, 0)
        check_range("reading.max_entities", self.max_entities, 1)
        check_range("reading.max_edges", self.max_edges, 1)
        check_range("reading.version", self.version, 1, 2)

    @classmethod
    def of(cls, given: "Reading | Mapping[str, Any] | None") -> "Reading":
        if isinstance(given, Reading):
            return given
        if not isinstance(given, Mapping | None):
            raise UsageError(f"reading must be a Reading, or a dict of its options, not {given!r}")
        for name in given or ():
            check_choice("option of reading:", name, list(cls.__annotations__))
        return cls(**given or {})


def reading_of(env: Any) -> Reading:
    """An env that doesn't come from `make_env` has the default one."""
    found = attribute_of(env, "reading")
    return found if isinstance(found, Reading) else Reading()
