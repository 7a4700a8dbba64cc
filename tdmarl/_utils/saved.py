"""State as plain data, which `torch.load(weights_only=True)` accepts and any device can take."""

import contextlib
import re
import warnings
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.nn.parameter import is_lazy
from torchrl.envs import Transform, TransformedEnv

from tdmarl._utils.private_torch import tree_map_only

PACKED_KIND = "tdmarl_kind"


def pack(value: Any, *, copy: bool = True) -> Any:
    """A copy of `value` on the CPU. Tensors that share memory still do."""
    return _Copier(torch.device("cpu"), copy).pack(value)


def unpack(value: Any, device: torch.device | None, *, copy: bool = True) -> Any:
    """The reverse of `pack`, as another copy."""
    return _Copier(torch.device(device or "cpu"), copy).unpack(value)


def copied(value: Any) -> Any:
    """A copy in which each tensor stays on its device, so that nothing waits."""
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), value)


def on_cpu(value: Any) -> Any:
    """A copy in which each tensor is on the CPU."""
    return tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), value)


class _Copier:
    def __init__(self, device: torch.device, copy: bool) -> None:
        self._device, self._copies = device, copy
        # The originals are held, so that no id or address is used twice.
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}
        self._storages: dict[int, Tensor] = {}

    def _copy(self, tensor: Tensor) -> Tensor:
        if not self._copies:  # a plain tensor, whose storage ends where it does
            return torch.from_numpy(tensor.numpy(force=True))
        if id(tensor) not in self._tensors:
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self._storages:
                data = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
                self._storages[storage.data_ptr()] = data.to(self._device, copy=True)
            copy = torch.empty(0, dtype=tensor.dtype, device=self._device)
            if tensor.numel():
                moved = self._storages[storage.data_ptr()].untyped_storage()
                copy.set_(moved, tensor.storage_offset(), tensor.shape, tensor.stride())
            self._tensors[id(tensor)] = tensor, copy if tensor.numel() else copy.view(tensor.shape)
        return self._tensors[id(tensor)][1]

    def pack(self, value: Any) -> Any:
        if isinstance(value, TensorDictBase):
            entries = self.pack(dict(value.items()))
            return {
                PACKED_KIND: "rows",
                "of": entries,
                "shape": list(value.shape),
                "names": value.names,
            }
        if isinstance(value, np.ndarray | np.generic):
            array = np.asarray(value)
            data = torch.from_numpy(array.flatten().view(np.uint8))
            scalar = isinstance(value, np.generic)
            shape = None if scalar else list(array.shape)
            return {PACKED_KIND: "array", "of": data, "shape": shape, "dtype": array.dtype.str}
        return self._within(value, self.pack)

    def unpack(self, value: Any) -> Any:
        kind = value.get(PACKED_KIND) if isinstance(value, dict) else None
        if kind == "rows":
            names = value["names"] if any(value["names"]) else None
            return TensorDict(self.unpack(value["of"]), value["shape"], self._device, names=names)
        if kind == "array":
            array = value["of"].cpu().numpy().view(value["dtype"]).copy()
            return array[0] if value["shape"] is None else array.reshape(value["shape"])
        return self._within(value, self.unpack)

    def _within(self, value: Any, convert: Any) -> Any:
        if isinstance(value, Tensor):
            return self._copy(value)
        if isinstance(value, dict):
            return {key: convert(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(convert, value))
        return value


def restore_generator(generator: torch.Generator, state: Tensor) -> None:
    """A state from another kind of device can't be continued, and seeds a new stream."""
    if state.shape == generator.get_state().shape:
        generator.set_state(state.cpu().clone())
    else:
        generator.manual_seed(zlib.crc32(state.cpu().numpy().tobytes()))


def env_state(env: Any) -> dict[str, Any]:
    """An env's or a transform's `state_dict` as plain data. A lazy buffer is empty at first."""
    state = _state_dict(env).items()
    return pack({key: torch.empty(0) if is_lazy(value) else value for key, value in state})


def load_env_state(env: Any, saved: Mapping[str, Any], *, episodes: bool) -> None:
    """Without `episodes`, what stock transforms keep for each env, such as frames, is left out."""
    state, has_lazy = _state_dict(env), isinstance(env, TransformedEnv | Transform)
    for key, value in unpack(saved, None if isinstance(env, Transform) else env.device).items():
        own = state.get(key)
        if isinstance(own, Tensor) and is_lazy(own):
            if not (episodes and value.numel()):
                del state[key]
                continue
            own.materialize(value.shape, value.device, value.dtype)
        if has_lazy and isinstance(own, Tensor) and 0 in own.stride():  # a constant, broadcast
            del state[key]
        elif not isinstance(own, Tensor) or own.shape[:1] == value.shape[:1]:
            state[key] = value
    with _quiet():
        env.load_state_dict(state, **{"strict": False} if has_lazy else {})


def states_by_transform(saved: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The parts of a transformed env's `env_state`, for each of its transforms that has any."""
    parts: dict[str, dict[str, Any]] = {}
    for key, value in saved.items():
        name = re.sub(r"^(transforms\.\d+\.)*", "", key)
        parts.setdefault(key.removesuffix(name), {})[name] = value
    return list(parts.values())


def _state_dict(env: Any) -> dict[str, Any]:
    has_lazy = isinstance(env, TransformedEnv | Transform)
    with _quiet():
        return env.state_dict(**{"keep_vars": True} if has_lazy else {})


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """VecNorm warns whenever it is saved or loaded before its first step, as in each new env."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*VecNorm")
        yield


def save_episodes(env: Any) -> list[Any] | None:
    """What the episodes under way need to go on, or `None` if the env can't tell.

    An env or a transform takes part with `episode_state()` and `load_episode_state(state)`,
    which says whether it worked. Unlike a `state_dict`, this depends on the number of envs.
    """
    base, *transforms = _stateful(env)
    state = base.episode_state() if hasattr(base, "episode_state") else None
    return None if state is None else [state, *(part.episode_state() for part in transforms)]


def load_episodes(env: Any, state: list[Any]) -> bool:
    pairs = zip(_stateful(env), state, strict=True)
    return all(part.load_episode_state(own) for part, own in pairs)


def _stateful(env: Any) -> list[Any]:
    transforms = []
    while hasattr(env, "base_env"):
        transforms += [m for m in env.transform.modules() if hasattr(type(m), "episode_state")]
        env = env.base_env
    return [env, *transforms]
