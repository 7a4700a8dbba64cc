"""TorchRL transforms for groups, masks, shared rewards and normalisation.

They work on tdmarl's envs and on TorchRL's own multi-agent envs.
"""

from tdmarl.transforms._base import GroupTransform as GroupTransform
from tdmarl.transforms._base import rollout_obstacle as rollout_obstacle
from tdmarl.transforms._frames import FrameStack
from tdmarl.transforms._index import AddAgentIndex
from tdmarl.transforms._index import with_index as with_index
from tdmarl.transforms._lens import MEMORY as MEMORY
from tdmarl.transforms._lens import Lens as Lens
from tdmarl.transforms._lens import Sight as Sight
from tdmarl.transforms._lens import as_raw as as_raw
from tdmarl.transforms._masks import BlankEmptySlots, DeriveMasks
from tdmarl.transforms._normalize import NormalizeObservation, NormalizeReward
from tdmarl.transforms._normalize import freeze_statistics as freeze_statistics
from tdmarl.transforms._normalize import frozen_statistics as frozen_statistics
from tdmarl.transforms._normalize import normalizers as normalizers
from tdmarl.transforms._normalize import shared_by_ranks as shared_by_ranks
from tdmarl.transforms._population import ActEvery, DropAgents
from tdmarl.transforms._raw import apply_in_view as apply_in_view
from tdmarl.transforms._raw import changes_actions as changes_actions
from tdmarl.transforms._raw import changes_in_view as changes_in_view
from tdmarl.transforms._raw import is_of_the_game as is_of_the_game
from tdmarl.transforms._raw import keep_raw as keep_raw
from tdmarl.transforms._raw import keeps_the_view as keeps_the_view
from tdmarl.transforms._raw import raw_entries as raw_entries
from tdmarl.transforms._raw import serve_raw as serve_raw
from tdmarl.transforms._raw import wants_raw as wants_raw
from tdmarl.transforms._regroup import MergeGroups, Regroup, SplitGroup
from tdmarl.transforms._reshape import Reshape as Reshape
from tdmarl.transforms._rewards import ClipReward, EpisodeReturns, ShareReward
from tdmarl.transforms._rewards import RewardTransform as RewardTransform
from tdmarl.transforms._shaping import ShapeReward
from tdmarl.transforms._stand_in import Layout as Layout
from tdmarl.transforms._stand_in import detached as detached
from tdmarl.transforms._super_agent import AsSuperAgent

__all__ = [
    "ActEvery",
    "AddAgentIndex",
    "AsSuperAgent",
    "BlankEmptySlots",
    "ClipReward",
    "DeriveMasks",
    "DropAgents",
    "EpisodeReturns",
    "FrameStack",
    "MergeGroups",
    "NormalizeObservation",
    "NormalizeReward",
    "Regroup",
    "ShapeReward",
    "ShareReward",
    "SplitGroup",
]
