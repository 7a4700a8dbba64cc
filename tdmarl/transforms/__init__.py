"""TorchRL transforms for groups, masks, shared rewards and normalisation.

They work on tdmarl's envs and on TorchRL's own multi-agent envs.
"""

from tdmarl.transforms._base import GroupTransform as GroupTransform
from tdmarl.transforms._frames import FrameStack
from tdmarl.transforms._index import AddAgentIndex
from tdmarl.transforms._index import with_index as with_index
from tdmarl.transforms._masks import BlankEmptySlots, DeriveMasks
from tdmarl.transforms._normalize import NormalizeObservation, NormalizeReward
from tdmarl.transforms._normalize import frozen_statistics as frozen_statistics
from tdmarl.transforms._normalize import normalizers as normalizers
from tdmarl.transforms._normalize import shared_by_ranks as shared_by_ranks
from tdmarl.transforms._population import ActEvery, DropAgents
from tdmarl.transforms._regroup import MergeGroups, Regroup, SplitGroup
from tdmarl.transforms._rewards import ClipReward, EpisodeReturns, ShareReward
from tdmarl.transforms._rewards import RewardTransform as RewardTransform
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
    "ShareReward",
    "SplitGroup",
]
