"""Following, from batch to batch, the slots that don't act."""

from dataclasses import dataclass, field

import torch
from tensordict import TensorDictBase
from torch import Tensor

from tdmarl import keys
from tdmarl._utils import env_ids, recall, remember
from tdmarl.data._counts import acts_next, oddities, waits_next, with_gaps
from tdmarl.masks import acting, groups_in


@dataclass
class Gaps:
    """What a replay has seen of empty slots and waiting agents.

    Attributes:
        complete: the groups in which all agents have always been there and acted.
        waits: by group and env id, how long each slot has been waiting.
        longest_wait: by group, the most steps that an agent has waited.
    """

    complete: list[str]
    waits: dict[str, Tensor] = field(default_factory=dict)
    longest_wait: dict[str, int] = field(default_factory=dict)

    def note(self, batch: TensorDictBase) -> None:
        self._note_gaps(batch)
        self._note_waits(batch)

    def _note_gaps(self, batch: TensorDictBase) -> None:
        masks, gaps = [], set()
        for group in self.complete:
            if (known := oddities(batch, group)) is None:
                masks += [(group, acting(batch.get(group))), (group, acts_next(batch, group))]
            elif known.has_gaps:
                gaps.add(group)
        gaps |= with_gaps(masks)
        self.complete = [group for group in self.complete if group not in gaps]

    def _note_waits(self, batch: TensorDictBase) -> None:
        """A window must reach an agent's next decision, however long it waits."""
        for group in groups_in(batch):
            if group in self.complete or acting(batch.get((keys.NEXT, group))) is None:
                continue
            if (known := oddities(batch, group)) is not None and not known.has_waits:
                self.waits.pop(group, None)
                continue
            waiting = waits_next(batch, group)
            time = torch.arange(1, batch.shape[1] + 1, device=waiting.device)[:, None]
            table, ids = self.waits.get(group), env_ids(batch)
            before = time.new_zeros(()) if table is None else -recall(table, ids)
            waits = time - torch.where(waiting, before, time).cummax(1).values
            self.waits[group] = remember(table, ids, waits[:, -1:])
            self.longest_wait[group] = max(self.longest_wait.get(group, 0), int(waits.max()))
