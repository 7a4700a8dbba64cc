"""The TensorDict layout that every part of tdmarl shares.

A per-agent entry lives at `(group, KEY)` with shape `[*B, N, ...]`, where `B` is the batch shape
and `N` the group's slots. `docs/data.md` has the full table.
"""

from typing import Final

__all__ = [
    "ACTION",
    "ACTION_MASK",
    "ADVANTAGE",
    "ALIVE",
    "ARRIVED",
    "ATTENTION",
    "CAN_HEAR",
    "CAN_SPEAK",
    "COMM",
    "DONE",
    "EDGES",
    "EDGE_LINKS",
    "EDGE_MASK",
    "ENTITIES",
    "ENTITY_MASK",
    "ENV_REWARD",
    "EPISODE_RETURN",
    "FIXED",
    "IDLE",
    "INFO",
    "IS_INIT",
    "LOG_PROB",
    "MASK",
    "MEMORY",
    "MESSAGE",
    "NEXT",
    "NEXT_MEMORY",
    "OBSERVATION",
    "OPPONENT",
    "OVERHEARD",
    "POLICY_LAG",
    "POLICY_VERSION",
    "POLICY_WEIGHT",
    "POSITION",
    "RAW",
    "RAW_ACTION",
    "REPLAY_INDEX",
    "REWARD",
    "SEAT",
    "SILENT",
    "STATE",
    "SUCCESS",
    "TD_ERROR",
    "TEAM_RETURN",
    "TEAM_VALUE",
    "TEAM_VALUE_TARGET",
    "TERMINATED",
    "TRUNCATED",
    "VALUE",
    "VALUE_TARGET",
    "WEIGHT",
]

# Written by the env.
OBSERVATION: Final = "observation"
ACTION_MASK: Final = "action_mask"
ALIVE: Final = "alive"  # an agent is in the slot
MASK: Final = "mask"  # it acts at this step, so this is a training sample
IS_INIT: Final = "is_init"  # first step of a life in this slot
REWARD: Final = "reward"
TERMINATED: Final = "terminated"  # in a group: of a life; at the root: of the episode
TRUNCATED: Final = "truncated"
INFO: Final = "info"
POSITION: Final = "position"  # optional: in the env's units, if the observation doesn't hold it
RAW: Final = "raw"  # nested, under transforms and where a policy needs it: the env's own entries
CAN_SPEAK: Final = "can_speak"  # optional: channels carry only these agents' messages
CAN_HEAR: Final = "can_hear"  # optional: and only to these

# Within an observation, for a Sequence or a Graph space. The masks hold where there is no padding.
ENTITIES: Final = "entities"
ENTITY_MASK: Final = "entity_mask"
EDGES: Final = "edges"
EDGE_LINKS: Final = "edge_links"  # each edge's source and target among the entities
EDGE_MASK: Final = "edge_mask"

# Written by the env, at the root only.
STATE: Final = "state"
DONE: Final = "done"
NEXT: Final = "next"
SUCCESS: Final = "success"  # tasks: the episode is a success if it ends now
IDLE: Final = "idle"  # no transition: the env only resets, or waits for the others' episodes

# Written by transforms.
ENV_REWARD: Final = "env_reward"  # the reward before any sharing, clipping or scaling
EPISODE_RETURN: Final = "episode_return"  # the env's rewards so far in this life
TEAM_RETURN: Final = "team_return"  # at the root: the same for all agents, in this episode

# Written by the policy.
ACTION: Final = "action"
RAW_ACTION: Final = "raw_action"  # a continuous action before it is squashed into its bounds
LOG_PROB: Final = "action_log_prob"
MEMORY: Final = "memory"  # nested: the recurrent states that this step starts from
NEXT_MEMORY: Final = "next_memory"  # and those that it ends with
COMM: Final = "comm"  # nested: what training needs to repeat this step's messages
MESSAGE: Final = "message"  # on request, by the receivers' group
ATTENTION: Final = "attention"  # on request, by the senders' group
ARRIVED: Final = "arrived"  # likewise: whose messages have reached each agent

# Written by a `Lineup`, and by a pool of opponents.
FIXED: Final = "fixed"  # the slot is played by a policy that doesn't learn
SILENT: Final = "silent"  # it is played by a substitute, so the group's actor sends nothing for it
OVERHEARD: Final = "overheard"  # nested, by the receivers' group: what the substitutes sent
SEAT: Final = ("collector", "seat")  # the side that the learner plays in this episode
OPPONENT: Final = ("collector", "opponent")  # the member of the pool that plays the others

# Written by a collector with workers. These are full keys.
POLICY_VERSION: Final = ("collector", "policy_version")  # the batches before its weights were read
POLICY_LAG: Final = ("collector", "policy_lag")  # without sync: the batches since
POLICY_WEIGHT: Final = "policy_weight"  # `[*B, N, 1]`, of an agent's objective in `MAPPOLoss`

# Written by the critic and the advantage estimate, all in the units of the reward.
VALUE: Final = "state_value"
ADVANTAGE: Final = "advantage"
VALUE_TARGET: Final = "value_target"
TEAM_VALUE: Final = "team_value"  # for credit after exit; the same in every slot
TEAM_VALUE_TARGET: Final = "team_value_target"

# Written by the replay at the root, and by the off-policy losses in the group.
WEIGHT: Final = "priority_weight"  # a row's importance weight; 0 if it isn't to be trained on
REPLAY_INDEX: Final = "replay_index"  # where its window was drawn
TD_ERROR: Final = "td_error"
