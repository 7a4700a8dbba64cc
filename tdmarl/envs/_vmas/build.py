"""Building VMAS envs from scenarios."""

import copy
import importlib
import inspect
import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import vmas
from vmas.simulator.environment import Environment
from vmas.simulator.scenario import BaseScenario

from tdmarl._utils import or_random
from tdmarl.envs._options import EnvOptions
from tdmarl.envs._stream import RandomStream
from tdmarl.envs._vmas.adapter import VmasAdapter
from tdmarl.envs._vmas.probe import probe
from tdmarl.envs._vmas.unseeded import unseeded
from tdmarl.errors import UsageError, check_range, unknown

SCENARIOS: list[str] = [*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios]

# ball_passage compiles too, but needs a new trace after each full reset.
_FALL_BACK = "ball_passage", "discovery", "football", "road_traffic"
COMPILING = [name for name in (*vmas.scenarios, *vmas.mpe_scenarios) if name not in _FALL_BACK]

# More than half of the scenarios never end by themselves.
_MAX_STEPS = 100
_VMAS_OPTIONS = [
    "max_steps",
    "continuous_actions",
    "multidiscrete_actions",
    "clamp_actions",
    "grad_enabled",
]
_LAYOUT = {"terminated_truncated": True, "dict_spaces": False}


def scenario_class(name: str) -> type[BaseScenario]:
    # The attribute `vmas.scenarios` is a list of names, which hides the package.
    scenario = importlib.import_module("vmas.scenarios").load(f"{name}.py").Scenario
    scenario.__name__ = name  # a class of our own: each load runs the file again
    return scenario


def from_scenario(
    scenario: type[BaseScenario] | BaseScenario, options: Mapping[str, Any], wanted: EnvOptions
) -> VmasAdapter:
    num_envs, device = wanted.num_envs, wanted.device
    kind = scenario if isinstance(scenario, type) else type(scenario)
    options = {"max_steps": _MAX_STEPS, **options, **_LAYOUT}
    _check_options(options)
    pristine = None if scenario is kind else copy.deepcopy(scenario)

    def another(envs: int) -> Environment:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the env itself has given them
            return _build(copy.deepcopy(pristine) or kind(), options, envs, device)

    seed = or_random(wanted.seed)
    with RandomStream(device, seed).active():
        # A scenario that has a world may be another env's.
        is_free = pristine is not None and scenario._world is None
        own = scenario if is_free else copy.deepcopy(pristine) or kind()
        env = _build(own, options, num_envs, device)
    return VmasAdapter(env, probe(env, another), seed, wanted)


def from_env(env: Environment, wanted: EnvOptions) -> VmasAdapter:
    wanted.check_batch(env.num_envs, env.steps.device)
    if env.dict_spaces:
        raise UsageError("the source built a VMAS env with dict_spaces=True; leave that out")
    env.terminated_truncated = True
    env.max_steps = env.max_steps or _MAX_STEPS
    return VmasAdapter(env, probe(env, None), or_random(wanted.seed), wanted)


def _check_options(options: Mapping[str, Any]) -> None:
    limit, *switches = _VMAS_OPTIONS
    if not isinstance(options[limit], int | float | None):
        raise UsageError(f"env option {limit} must be a number, not {options[limit]!r}")
    check_range(limit, options[limit], 1)
    for name, value in options.items():  # numbers of entities, each of which takes time to build
        if name.startswith(("n_", "num_")) and isinstance(value, int | float):
            check_range("a scenario's number of entities", value, -math.inf)
    for name in switches:
        if not isinstance(options.get(name, False), bool):
            raise UsageError(f"env option {name} must be true or false, not {options[name]!r}")
    if options.get("multidiscrete_actions") and options.get("continuous_actions", True):
        raise UsageError("multidiscrete_actions needs continuous_actions set to false")


def _build(
    scenario: BaseScenario, options: Mapping[str, Any], num_envs: int, device: torch.device
) -> Environment:
    """An env whose construction draws from the active stream."""
    env = Environment.__new__(Environment)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="Scenario kwargs")
        try:
            unseeded("__init__")(env, scenario, num_envs, device, **copy.deepcopy(options))
        except (UserWarning, TypeError) as error:
            # VMAS only warns of unused options; an explicit signature raises.
            for name in options:
                if re.search(
                    rf"[{{ ]{re.escape(repr(name))}:|argument '{re.escape(name)}'", str(error)
                ):
                    raise unknown("env option", name, _option_names(scenario)) from error
            raise
    return env


def _option_names(scenario: BaseScenario) -> list[str]:
    """Scenarios take options out of `**kwargs`, so their names are only in the source."""
    names = set(_VMAS_OPTIONS)
    parameters = list(inspect.signature(scenario.make_world).parameters.values())[2:]
    names.update(p.name for p in parameters if p.kind != p.VAR_KEYWORD)
    for kind in type(scenario).__mro__:
        for function in filter(inspect.isfunction, vars(kind).values()):
            try:
                source = inspect.getsource(function)
            except OSError:  # typed at a prompt
                continue
            names.update(re.findall(r"""kwargs\.(?:pop|get)\(\s*["'](\w+)""", source))
    return sorted(names)
