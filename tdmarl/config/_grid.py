"""From a grid of options, or random draws from it, to the configs of a sweep."""

import copy
import dataclasses
import itertools
import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

from tdmarl._utils import checked_type
from tdmarl.config._config import Config
from tdmarl.config._parser import SECTIONS, TYPES
from tdmarl.errors import UsageError, check_choice, check_range

Grid = Mapping[str, Any] | Sequence[Mapping[str, Any]]


def settings_of(grid: Grid, draws: int | None, seed: int) -> list[dict[str, Any]]:
    """Each holds a value for each option of its grid. More draws start with the same settings."""
    grids = [grid] if isinstance(grid, Mapping) else grid
    if not isinstance(grids, list | tuple) or not all(isinstance(x, Mapping) for x in grids):
        raise UsageError(f"""the grid is {grid!r}; write it as in '{{"lr": [0.001, 0.003]}}'""")
    check_range("the number of settings", draws, 1)
    settings: list[dict[str, Any]] = []
    for each in grids:
        for name, values in each.items():
            _check_axis(name, values, draws)
        if draws is None:
            count = len(settings) + math.prod(map(len, each.values()))
            check_range("the number of settings", count, 1)
            settings += [dict(zip(each, x, strict=True)) for x in itertools.product(*each.values())]
        else:
            streams = {name: random.Random(f"{seed} {name}") for name in each}
            settings += [{n: _draw(x, streams[n]) for n, x in each.items()} for _ in range(draws)]
    if not settings:
        raise UsageError("the grid has no setting; give it one, or {} for the options as they are")
    return settings


def _check_axis(name: str, values: Any, draws: int | None) -> None:
    if name == "seed":
        raise UsageError("seed can't be in the grid; list the seeds in seeds")
    if isinstance(values, list | tuple) and values:
        return
    if not isinstance(values, Mapping) or not {"low", "high"} <= values.keys():
        raise UsageError(f"the grid has {values!r} for {name}; give a list of its values")
    if draws is None:
        raise UsageError(f"the grid has a range for {name}; say how many to draw, in draws")
    for key, value in values.items():
        check_choice(f"key of the range of {name}:", key, ("low", "high", "log"))
        checked_type(f"{key} of {name}", value, bool if key == "log" else float)
    check_range(f"low of {name}", values["low"], 1e-300 if values.get("log") else -math.inf)
    check_range(f"high of {name}", values["high"], values["low"])


def _draw(values: Any, stream: random.Random) -> Any:
    if not isinstance(values, Mapping):
        return stream.choice(values)
    low, high = values["low"], values["high"]
    is_whole = isinstance(low, int) and isinstance(high, int)
    ends = low, high + is_whole
    is_log = values.get("log")
    value = math.exp(stream.uniform(*map(math.log, ends))) if is_log else stream.uniform(*ends)
    return min(max(math.floor(value) if is_whole else float(f"{value:.3g}"), low), high)


def config_with(options: Mapping[str, Any], setting: Mapping[str, Any]) -> Config:
    """`options` are keywords of `Config`. In `setting`, `a.b` is nested."""
    own: dict[str, Any] = copy.deepcopy(
        {
            n: vars(x) if n in SECTIONS and dataclasses.is_dataclass(x) else x
            for n, x in options.items()
        }
    )
    for name, value in setting.items():
        *outer, last = str(name).split(".")
        place = own
        for part in outer:
            place[part] = {} if place.get(part) is None else place[part]
            place = place[part]
            if not isinstance(place, dict):
                raise UsageError(f"{part} holds no options, so {name} can't be set; check its name")
        if last in SECTIONS and not outer and isinstance(value, Mapping):
            value = own.get(last, {}) | dict(value)
        place[last] = copy.deepcopy(value)
    for name, value in own.items():
        check_choice("option", name, TYPES)
        if name in SECTIONS:
            for key in checked_type(name, value, dict):
                check_choice("option", f"{name}.{key}", TYPES)
            own[name] = SECTIONS[name](**value)
    if not own.get("env"):
        raise UsageError("no env given; name one, or list some in the grid")
    return Config(**own)
