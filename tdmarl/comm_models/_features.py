"""Observations of any layout as flat float vectors."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.data import Binary, Bounded, Categorical, Composite, MultiCategorical, TensorSpec
from torchrl.envs import EnvBase

from tdmarl import _pooling as pooling
from tdmarl import keys
from tdmarl._utils import Reading, Standardizer, attribute_of, described, reading_of, tried
from tdmarl.comm_models._cnn import CNN, channels_of, is_image
from tdmarl.comm_models._entities import Entities
from tdmarl.comm_models._modes import learn_norms, with_running_statistics
from tdmarl.errors import UsageError, check_choice, check_range
from tdmarl.masks import blank

# A module; or a function that builds one from an agent's observation spec; or those by group.
Encoder = nn.Module | Callable[[TensorSpec], nn.Module] | Mapping[str, Any] | None

_TRIAL_ROWS = 3


class _Normalizing(nn.Module):
    moments: Standardizer
    width: int

    def _tracked(self, data: TensorDictBase) -> dict[NestedKey, Tensor]:
        return {path: data.get(path).float() for path in self.moments.by_key}

    def update(self, data: TensorDictBase, present: Tensor | None) -> None:
        if not self.moments.by_key:
            return
        news = Standardizer() if pooling.parts().count > 1 else self.moments
        news.learn(self._tracked(data), data.ndim, present)
        if news is not self.moments:
            self.moments.merge_pooled(news)


class Features(_Normalizing):
    """Joins the entries under `key`: indices one-hot, bytes scaled to [0, 1], images by a CNN,
    and lists of entities by `Entities`.

    Args:
        spec: the spec of the TensorDict that holds `key`.
        key: a tensor or a nested TensorDict.
        reading: the env's.
        normalize: standardise the other floats, by the data given to `update`.

    Attributes:
        assumed: what the spec didn't say, in words.
    """

    def __init__(
        self, spec: Composite, key: str, reading: Reading | None = None, *, normalize: bool = False
    ) -> None:
        super().__init__()
        reading = reading or Reading()
        paths = sorted(Composite({key: spec[key]}).keys(True, True), key=str)
        self._lists = _lists(paths) if reading.max_entities else []
        self.paths: list[NestedKey] = [
            path for path in paths if not any(path[: len(own)] == own for own in self._lists)
        ]
        self._sizes = [_categories(spec[path], spec.ndim) for path in self.paths]
        self.images, self.moments = nn.ModuleDict(), Standardizer()
        of_an_entity = functools.partial(Features, reading=reading)
        self.lists = nn.ModuleList(Entities(spec[path], of_an_entity) for path in self._lists)
        self.width = sum(part.width for part in self.lists)  # type: ignore[misc]
        self.assumed: list[str] = []
        for i, (path, sizes) in enumerate(zip(self.paths, self._sizes, strict=True)):
            shape, dtype = spec[path].shape[spec.ndim :], spec[path].dtype
            name = path if isinstance(path, str) else ".".join(path)
            if not sizes and dtype == torch.uint8:
                most = _byte_max(spec[path], spec.ndim, reading)
                self.register_buffer(f"_most_{i}", most, persistent=False)
                by = f"{most.max():g}" if most.min() == most.max() else "its upper bounds"
                self.assumed.append(f"the {name} is divided by {by} (reading.byte_max)")
            channels = channels_of(shape, reading)
            if not sizes and is_image(shape, dtype, channels):
                self.images[str(i)] = cnn = CNN(shape, channels)
                self.width += cnn.width
                kind = f"an image with its channels {channels} (reading.channels)"
                self.assumed.append(f"the {name} is {kind if len(shape) > 2 else 'a grey image'}")
                continue
            self.width += sum(sizes) or shape.numel()
            check_range("an index's number of values", max(sizes, default=0), 0)
            if normalize and not sizes and dtype not in (torch.uint8, torch.bool):
                self.moments.track(path, shape, str(i))

    def forward(self, data: TensorDictBase, present: Tensor | None) -> Tensor:
        """`[*data.shape, width]`, with zeros where `present` doesn't hold."""
        parts, standardised = [], self.moments(self._tracked(data), data.ndim)
        for i, (path, sizes) in enumerate(zip(self.paths, self._sizes, strict=True)):
            value = standardised[path] if path in standardised else data.get(path)
            if not sizes:
                most = getattr(self, f"_most_{i}", None)
                value = value.float() if most is None else value / most
            if str(i) in self.images:
                value = self.images[str(i)](blank(value, present))
            value = value.reshape(*data.shape, math.prod(value.shape[data.ndim :]))
            if sizes:
                # Compared, not scattered: `one_hot` reads its input back to check the range.
                columns = zip(value.split(1, -1), sizes, strict=True)
                parts += [(c == torch.arange(n, device=c.device)).float() for c, n in columns]
            else:
                parts.append(value)
        for path, encoder in zip(self._lists, self.lists, strict=True):
            parts.append(encoder(data.get(path).apply(lambda x: blank(x, present))))
        return blank(parts[0] if len(parts) == 1 else torch.cat(parts, -1), present)


def _lists(paths: list[Any]) -> list[tuple[str, ...]]:
    """The keys of the outermost lists of entities."""
    found = [path[:-1] for path in paths if path[-1] == keys.ENTITY_MASK]
    return [path for path in found if not any(path[:n] in found for n in range(len(path)))]


def _byte_max(spec: TensorSpec, batch_dims: int, reading: Reading) -> Tensor:
    if isinstance(spec, Bounded) and reading.byte_max is None and reading.version > 1:
        most = per_sample(spec.space.high, spec, batch_dims, torch.amax).float().clamp(min=1)
        return most.max() if most.min() == most.max() else most
    is_flag = isinstance(spec, Binary) and reading.version > 1
    return torch.tensor(float(reading.byte_max or (1 if is_flag else 255)))


class EncoderFeatures(_Normalizing):
    """A user's encoder in the place of `Features`. It gets all slots' observations at once."""

    def __init__(self, spec: Composite, encoder: Any, *, normalize: bool) -> None:
        super().__init__()
        own = spec[keys.OBSERVATION][(0,) * spec.ndim]
        module = encoder if isinstance(encoder, nn.Module) else encoder(own.clone())
        self.module, self.moments = module.to(spec.device), Standardizer()
        with_running_statistics(self.module)
        leaves = Composite({keys.OBSERVATION: spec[keys.OBSERVATION]}).items(True, True)
        for path, leaf in sorted(leaves, key=lambda pair: str(pair[0])) if normalize else ():
            if leaf.dtype.is_floating_point:
                self.moments.track(path, leaf.shape[spec.ndim :])
        encoded = tried(self.module, "encoder", own.zero((_TRIAL_ROWS,)))
        if not isinstance(encoded, Tensor) or encoded.ndim != 2 or len(encoded) != _TRIAL_ROWS:
            raise UsageError(
                f"the encoder {type(module).__name__} gave {described(encoded)} for {_TRIAL_ROWS} "
                "observations; return [rows, any width]"
            )
        self.width = encoded.shape[-1]

    def update(self, data: TensorDictBase, present: Tensor | None) -> None:
        super().update(data, present)
        learn_norms(self.module, lambda: self(data, present), present)

    def forward(self, data: TensorDictBase, present: Tensor | None) -> Tensor:
        seen = data.select(keys.OBSERVATION).copy()
        for path, value in self.moments(self._tracked(data), data.ndim).items():
            seen.set(path, value)
        rows = _as_rows(seen.get(keys.OBSERVATION), data.ndim, present)
        return blank(self.module(rows).reshape(*data.shape, self.width), present)


def _as_rows(seen: Any, batch_dims: int, present: Tensor | None) -> Any:
    if isinstance(seen, Tensor):
        return blank(seen, present).flatten(0, batch_dims - 1)
    entries = {key: _as_rows(value, batch_dims, present) for key, value in seen.items()}
    return TensorDict(entries, [math.prod(seen.shape[:batch_dims])], seen.device)


def observation_features(
    env: EnvBase, group: str, encoder: Encoder, *, normalize: bool
) -> Features | EncoderFeatures:
    spec = group_spec(env, group)
    own = encoder.get(group) if isinstance(encoder, Mapping) else encoder
    if own is None:
        return Features(spec, keys.OBSERVATION, reading_of(env), normalize=normalize)
    return EncoderFeatures(spec, own, normalize=normalize)


def position_of(env: EnvBase, group: str) -> tuple[str, int] | None:
    """The entry that holds a group's positions, and their first index, if anyone has said."""
    if (start := reading_of(env).position) is not None:
        return keys.OBSERVATION, start
    if keys.POSITION in group_spec(env, group):
        return keys.POSITION, 0
    start = attribute_of(env, "position_start")
    return None if start is None else (keys.OBSERVATION, start)


def vector_in(agents: TensorDictBase, key: tuple[str, ...], size: int, reader: str) -> Tensor:
    """An entry with at least `size` numbers for each agent, as it was before any transform."""
    for entry in agents.get((keys.RAW, *key), None), agents.get(key, None):
        if isinstance(entry, Tensor) and entry.ndim == agents.ndim + 1 and entry.shape[-1] >= size:
            return entry
    names = [".".join(k) if isinstance(k, tuple) else k for k in agents.keys(True, True)]
    raise UsageError(
        f"{reader} needs a vector for each agent in {'.'.join(key)!r}, with a position in its "
        f"first {size} numbers; name another of {names}"
    )


def assumptions(env: EnvBase, groups: Iterable[str], *, positions: bool) -> list[str]:
    """How `env` is read, in words. `groups` are those that have the default encoder."""
    lines, reading = list(attribute_of(env, "assumed", ())), reading_of(env)
    with torch.random.fork_rng(devices=[]):
        for group in groups:
            own = Features(group_spec(env, group), keys.OBSERVATION, reading).assumed
            lines += [f"in group {group}, {line}" for line in own]
        if keys.STATE in env.observation_spec:
            lines += Features(env.observation_spec, keys.STATE, reading).assumed
    if positions:
        entry, start = position_of(env, group_names(env)[0]) or (None, None)
        where = {
            None: "no positions are known",
            keys.POSITION: "the env gives the positions",
            keys.OBSERVATION: f"a position starts at entry {start} of the observation",
        }
        lines.append(f"for the distances between agents, {where[entry]} (reading.position)")
    return lines


def _categories(spec: TensorSpec, batch_dims: int) -> list[int]:
    """How many values each index of one sample can take; empty if it doesn't hold indices."""
    if isinstance(spec, MultiCategorical):
        return per_sample(spec.nvec, spec, batch_dims, torch.amax).flatten().tolist()
    if isinstance(spec, Categorical) and not isinstance(spec, Binary) and spec.dtype != torch.bool:
        return [int(spec.space.n)] * math.prod(spec.shape[batch_dims:])
    return []


def per_sample(
    values: Tensor, spec: TensorSpec, batch_dims: int, reduce: Callable[[Tensor, int], Tensor]
) -> Tensor:
    """A property of `spec`, such as its bounds, without the batch dimensions."""
    return reduce(values.expand(spec.shape).reshape(-1, *spec.shape[batch_dims:]), 0)


def group_spec(env: EnvBase, group: str) -> Composite:
    """The observation spec of a group, with shape `[*env.batch_size, slots]`."""
    check_choice("group", group, group_names(env))
    return env.observation_spec[group]


def group_names(env: EnvBase) -> list[str]:
    """In the order of their names, which is the same for every copy of an env."""
    return sorted(
        name
        for name, spec in env.observation_spec.items()
        if isinstance(spec, Composite) and keys.OBSERVATION in spec.keys()  # noqa: SIM118
    )
