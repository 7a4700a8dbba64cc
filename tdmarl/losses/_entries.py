"""Reading the entries that `set_keys` names, and giving modules their inputs."""

from typing import Any

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from tdmarl import keys
from tdmarl.errors import UsageError
from tdmarl.masks import blank, groups_in, life_ends, present


def with_usual_keys(data: TensorDictBase, names: Any, group: str) -> TensorDictBase:
    """`data`; or a copy, with the rewards and ends that `names` points to in their usual places.

    An entry of the whole row, such as a root reward, holds for each agent.
    """
    given = {key: getattr(names, key) for key in (keys.REWARD, keys.TERMINATED, keys.DONE)}
    given = {key: name for key, name in given.items() if name != (group, key)}
    if not given:
        return data
    data = data.copy()
    following, agents = data.get(keys.NEXT), data.get((keys.NEXT, group))
    found = {
        key: read(following, name).reshape(*data.shape, -1).expand(agents.shape).unsqueeze(-1)
        for key, name in given.items()
    }
    if found.keys() - {keys.REWARD}:
        terminated, truncated = (end.unsqueeze(-1) for end in life_ends(following, group))
        done = found.pop(keys.DONE, terminated) | terminated | truncated
        found[keys.TRUNCATED] = done & ~found.setdefault(keys.TERMINATED, terminated)
    agents.update(found)
    return data


def inputs_for(tensordict: TensorDictBase, module: TensorDictModuleBase) -> TensorDictBase:
    """A copy for `module` to write to, with zeros in the empty slots of what it reads."""
    ahead = [(group, keys.NEXT_MEMORY) for group in groups_in(tensordict)]
    inputs = tensordict.exclude(keys.NEXT, *ahead).copy()
    if getattr(module, "ignores_empty_slots", False):
        return inputs
    for key in module.in_keys:
        mask = present(inputs.get(key[0])) if isinstance(key, tuple) else None
        if mask is not None and key[-1] == keys.ACTION_MASK:  # allowing nothing would give NaN
            inputs.set(key, inputs.get(key) | ~inputs.get(key).any(-1, keepdim=True))
        elif mask is not None:
            entry: Any = inputs.get(key)
            is_nested = isinstance(entry, TensorDictBase)
            inputs.set(
                key, entry.apply(lambda x, m=mask: blank(x, m)) if is_nested else blank(entry, mask)
            )
    return inputs


def read(tensordict: TensorDictBase, key: NestedKey) -> Tensor:
    value = tensordict.get(key, None)
    if value is None:
        raise UsageError(
            f"the data has no entry {key!r}; collect it with the loss's actor, for MAPPO call "
            "compute_advantages on it, or name another entry with set_keys"
        )
    return value
