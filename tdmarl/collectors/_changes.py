"""What hooks have changed in a collector's env and policy between batches."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torchrl.envs import EnvBase

from tdmarl._utils import (
    Watch,
    apply_changes,
    changes_of,
    has_users_parts,
    innermost,
    pack_value,
    transforms_of,
    unpack_value,
)


def _sources(env: EnvBase) -> list[Any]:
    """What simulates: each raw env, or the scenario."""
    own = vars(innermost(env))
    if "raw_env" in own:
        return [getattr(own["raw_env"], "scenario", own["raw_env"])]
    return [getattr(raw, "unwrapped", raw) for raw in own.get("raw_envs", ())]


class Changes:
    """What `set_parameters` got, and the numbers that a user's transforms keep in attributes.

    After `follow`, it also has any attribute that is set between batches.
    """

    def __init__(self, env: EnvBase, policy: Any) -> None:
        self._env = env
        self._roots: dict[str, Any] = {"policy": policy} if isinstance(policy, nn.Module) else {}
        self._roots["env"] = innermost(env)
        self._roots |= {f"transform {i}": x for i, x in enumerate(transforms_of(env))}
        self._roots |= {f"source {i}": x for i, x in enumerate(_sources(env))}
        self._users = [
            name for name, x in self._roots.items() if "transform" in name and has_users_parts(x)
        ]
        self._watches = {name: Watch(self._roots[name], buffers=True) for name in self._users}
        self._has_played = False

    def follow(self) -> None:
        for name in self._roots.keys() - self._watches.keys():
            self._watches[name] = Watch(self._roots[name], buffers=name != "policy")

    def after_batch(self) -> None:
        """What a transform sets in the first batch alone, such as a size, is no state."""
        for name in self._users if self._has_played else ():
            self._watches[name].note_own_state(self._env.batch_size[0])
        self._has_played = True
        self.forget_own()

    def own_state(self) -> dict[str, Any]:
        """What the user's transforms have changed in themselves, for `apply`."""
        found = {name: changes_of(self._roots[name], packed=False) for name in self._users}
        own = {n: {key: x for key, x in each.items() if not x[0]} for n, each in found.items()}
        return {"attributes": own} if any(own.values()) else {}

    def note(self) -> None:
        for watch in self._watches.values():
            watch.note()

    def forget_own(self) -> None:
        """Start anew, as what the env and the policy did to themselves is no hook's work."""
        for watch in self._watches.values():
            watch.start()

    def state(self, *, packed: bool = True) -> dict[str, Any]:
        self.note()
        parameters = dict(vars(innermost(self._env)).get("changed_parameters", {}))
        found = {name: changes_of(root, packed=packed) for name, root in self._roots.items()}
        return {
            "env_parameters": {n: pack_value(x, n) if packed else x for n, x in parameters.items()},
            "attributes": {name: own for name, own in found.items() if own},
        }

    def apply(self, state: Mapping[str, Any], *, only_new: bool = False) -> None:
        """`only_new` is for a worker, all of whose envs get the changes of the learner's one."""
        if parameters := unpack_value(state.get("env_parameters", {}), self._env.device):
            self._env.set_parameters(**parameters)
        attributes = state.get("attributes", {})
        for name, root in self._roots.items():
            usual = attributes.get("source 0", {}) if only_new and name.startswith("source") else {}
            apply_changes(root, attributes.get(name, usual), only_new=only_new)
        self.forget_own()
