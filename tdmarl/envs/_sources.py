"""From the name of an env to a function that builds it."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import gymnasium

from tdmarl.errors import UsageError, check_choice, unknown

TASKS = "goal_swap", "levers", "lifeboat", "switch_riddle", "traffic_junction", "two_step"
SOURCES = (
    "vmas/SCENARIO, pettingzoo/FAMILY/NAME, gym/ID, tdmarl/TASK, MODULE:CALLABLE or "
    "FILE.py:CALLABLE."
)


def resolve(source: str) -> Callable[..., Any]:
    """The factory that `source` names: of a VMAS scenario, or of an env."""
    if source.startswith("vmas/") and ":" not in source:
        from tdmarl.envs._vmas import scenario_class

        check_choice("env", source, _vmas_names())
        return scenario_class(source.removeprefix("vmas/"))
    if source.startswith("pettingzoo/") and ":" not in source:
        return _pettingzoo_factory(source)
    if source.startswith("gym/") and ".py:" not in source:
        return _gymnasium_factory(source)
    if source.startswith("tdmarl/") and ":" not in source:
        check_choice("env", source, _task_names())
        return resolve(f"tdmarl.tasks:{source.removeprefix('tdmarl/').title().replace('_', '')}")
    where, colon, name = source.rpartition(":")
    if not colon or not where:
        raise unknown(
            "env",
            source,
            [*_vmas_names(), *_pettingzoo_names(), *_gymnasium_names(), *_task_names()],
        )
    module = _load_file(Path(where).expanduser()) if where.endswith(".py") else _import(where)
    factory = getattr(module, name, None)
    if not callable(factory):
        choices = [key for key, item in vars(module).items() if callable(item) and key[0] != "_"]
        raise unknown(f"callable in {where}:", name, choices)
    return factory


def absolute(source: str) -> str:
    """`source` in a form that names the same env from any working directory."""
    where, _, name = source.rpartition(":")
    return f"{Path(where).expanduser().resolve()}:{name}" if where.endswith(".py") else source


def portable(source: str) -> Any:
    """`source` in a form that a worker can use without the user's files."""
    return resolve(source) if source.rpartition(":")[0].endswith(".py") else source


def takes(factory: Callable[..., Any], name: str) -> bool:
    """Whether `factory` has a parameter of this name. A class's own `__init__` counts."""
    function = factory.__init__ if isinstance(factory, type) else factory  # type: ignore[misc]
    return name in inspect.signature(function).parameters


def call(factory: Callable[..., Any], options: Mapping[str, Any]) -> Any:
    """`factory(**options)`, with a plain error for an option that it doesn't take."""
    try:
        return factory(**options)
    except TypeError as error:
        match = re.search(r"unexpected keyword argument '(.+?)'", str(error))
        if match is None or match[1] not in options:
            raise
        raise unknown("env option", match[1], _option_names(factory)) from error


def _option_names(factory: Callable[..., Any]) -> list[str]:
    """Factories tend to pass `**kwargs` down, so this looks at the env's constructors too."""
    takers = [factory.__init__ if isinstance(factory, type) else factory]  # type: ignore[misc]
    try:
        env = factory().unwrapped
    except Exception:  # it has required options; its own signature is all there is to go by
        pass
    else:
        takers += [type(env), type(getattr(env, "env", env))]
        env.close()
    names = [
        parameter.name
        for taker in takers
        for parameter in inspect.signature(taker).parameters.values()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    ]
    return sorted(set(names) - {"self"})


def _vmas_names() -> list[str]:
    from tdmarl.envs._vmas import SCENARIOS

    return [f"vmas/{name}" for name in SCENARIOS]


def _pettingzoo_names() -> list[str]:
    import pettingzoo

    names = {*pettingzoo.parallel_registry, *pettingzoo.aec_registry}
    return [f"pettingzoo/{name}" for name in sorted(names)]


def _gymnasium_names(module: str = "") -> list[str]:
    return [f"gym/{module}{name}" for name in gymnasium.registry]


def _task_names() -> list[str]:
    return [f"tdmarl/{name}" for name in TASKS]


def _gymnasium_factory(source: str) -> Callable[..., Any]:
    module, colon, name = source.removeprefix("gym/").rpartition(":")
    if module:
        _import(module)  # which registers its envs
    check_choice("env", source, _gymnasium_names(module + colon))

    def make(**options: Any) -> Any:
        try:
            # The checker takes a team's list of rewards for a fault.
            return gymnasium.make(module + colon + name, **{"disable_env_checker": True, **options})
        except gymnasium.error.DependencyNotInstalled as error:
            raise UsageError(f"{source} can't be imported: {error}") from error

    return make


def _pettingzoo_factory(source: str) -> Callable[..., Any]:
    import pettingzoo
    from pettingzoo.env_registry.exceptions import FailedToImport, PettingZooRegistryError

    name = source.removeprefix("pettingzoo/")
    for api in ("parallel", "aec"):
        with contextlib.suppress(PettingZooRegistryError, ValueError):
            spec = pettingzoo.spec(api, name)
            break
    else:
        raise unknown("env", source, _pettingzoo_names())

    def make(**options: Any) -> Any:
        try:
            return pettingzoo.make(api, spec, **options)
        except FailedToImport as error:
            raise UsageError(
                f"{source} can't be imported ({error.__cause__}); "
                f"run pip install 'pettingzoo[{spec.namespace}]'"
            ) from error

    return make


def _import(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{name!r} is neither a module nor a .py file; use MODULE:CALLABLE")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        missing = error.name or ""
        if not f"{name}.".startswith(f"{missing}."):
            raise  # the module is there, and one of its own imports failed
        parent = missing.rpartition(".")[0]
        if parent:
            found = pkgutil.iter_modules(getattr(sys.modules[parent], "__path__", []), f"{parent}.")
            raise unknown("env module", name, [module.name for module in found]) from error
        raise UsageError(
            f"no module named {missing!r}; install it, or name your file as FILE.py:CALLABLE"
        ) from error


def _load_file(path: Path) -> ModuleType:
    if not path.is_file():
        siblings = [str(sibling) for sibling in path.parent.glob("*.py")]
        if siblings:
            raise unknown("env file", str(path), siblings)
        raise UsageError(f"env file {str(path)!r} doesn't exist; check the path")
    return _run_file(path.resolve(), path.stat().st_mtime_ns)


@functools.cache
def _run_file(path: Path, modified: int) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_tdmarl_env_{abs(hash(path))}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # like a script, it may import the files beside it
    known = set(sys.modules)
    spec.loader.exec_module(module)
    # Workers, on other machines too, get the code itself: of the file, and of those beside it.
    for name in {spec.name, *(name for name in sys.modules.keys() - known if "." not in name)}:
        file = Path(getattr(sys.modules[name], "__file__", None) or "")
        if path.parent == (file.parent if file.name == "__init__.py" else file).parent:
            cloudpickle.register_pickle_by_value(sys.modules[name])
    return module
