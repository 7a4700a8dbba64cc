"""Users' own parts, named as `FILE.py:NAME` or `MODULE:NAME`."""

import copy
import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tdmarl._utils.plugin_files import is_installed, load_file, send_by_value
from tdmarl.errors import UsageError, check_choice, unknown

# Classes that were given from Python. Running their file again would make other classes.
_GIVEN: dict[tuple[str, int], Any] = {}


def is_plugin(name: str) -> bool:
    return bool(name.rpartition(":")[0])


def load_plugin(
    name: str, role: str, base: type | None = None, *, may_be_imported: bool = False
) -> Any:
    """The callable that `name` stands for; with `base`, a subclass of it. `role` is for errors."""
    where, _, attribute = name.rpartition(":")
    if not where:
        raise UsageError(f"{role} {name!r} names no plug-in; write FILE.py:NAME or MODULE:NAME")
    if (found := _GIVEN.get(_revision(name))) is None:
        if where.endswith(".py"):
            module = load_file(Path(where).expanduser(), role, may_be_imported=may_be_imported)
        else:
            module = import_module(where, role)
        if not callable(found := _attribute(module, attribute)):
            choices = [
                key for key, item in vars(module).items() if callable(item) and key[0] != "_"
            ]
            raise unknown(f"callable in {where}:", attribute, choices)
    if base is not None and not (isinstance(found, type) and issubclass(found, base)):
        raise UsageError(f"{role} {name} isn't a subclass of {base.__name__}; derive it from that")
    return found


def plugin_name(part: Any, role: str) -> str:
    """A name under which `load_plugin` finds a class or function, in a later process too."""
    if isinstance(part, str):
        return part
    module, name = sys.modules.get(getattr(part, "__module__", "")), getattr(part, "__name__", "")
    if getattr(module, name, None) is not part or not (file := getattr(module, "__file__", None)):
        raise UsageError(
            f"{role} {part!r} can't be imported when the run is opened; give a class or function "
            "that is defined at the top level of a .py file, or its name as FILE.py:NAME"
        )
    assert module is not None
    path = Path(file).resolve()
    if module.__name__ != "__main__":
        if is_installed(path) or path.with_name("__init__.py").exists():
            return f"{module.__name__}:{name}"
        send_by_value(module, path, path.read_bytes())
    _GIVEN[_revision(f"{path}:{name}")] = part
    return f"{path}:{name}"


def _revision(name: str) -> tuple[str, int]:
    path = Path(name.rpartition(":")[0])
    return name, path.stat().st_mtime_ns if path.suffix == ".py" and path.is_file() else 0


def absolute(name: str) -> str:
    """`name` in a form that stands for the same thing from any working directory."""
    where, _, attribute = name.rpartition(":")
    return f"{Path(where).expanduser().resolve()}:{attribute}" if where.endswith(".py") else name


def takes(factory: Callable[..., Any], name: str) -> bool:
    """Whether `factory` has a parameter of this name. A class's own `__init__` counts."""
    return name in _signature(factory).parameters


def _signature(factory: Any) -> inspect.Signature:
    is_class = isinstance(factory, type)
    return inspect.signature(functools.partial(factory.__init__, None) if is_class else factory)


def check_arguments(
    factory: Any, option: str, given: Mapping[str, Any], positional: int = 0
) -> None:
    """Refuse keywords that don't fit `factory`. `option` is where the user wrote them."""
    signature, name = _signature(factory), getattr(factory, "__name__", "the plug-in")
    parameters = list(signature.parameters.values())
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
        for key in given:
            check_choice(f"option of {name}:", key, [p.name for p in parameters[positional:]])
    try:
        signature.bind(*[None] * positional, **given)
    except TypeError as error:
        raise UsageError(f"{name} can't be built ({error}); check it and {option}") from error


def construct(factory: Any, option: str, given: Mapping[str, Any], *arguments: Any) -> Any:
    """`factory(*arguments, **given)`, with a plain error if `given` doesn't fit."""
    check_arguments(factory, option, given, len(arguments))
    try:
        return factory(*arguments, **copy.deepcopy(given))
    except TypeError as error:
        name = getattr(factory, "__name__", "the plug-in")
        raise UsageError(
            f"{option} {dict(given)} don't fit {name} ({error}); check both"
        ) from error


def tried(module: Any, role: str, *inputs: Any) -> Any:
    """What a user's module gives for some inputs, with a plain error if it can't take them."""
    try:
        with torch.no_grad():
            return module(*inputs)
    except (RuntimeError, TypeError) as error:
        raise UsageError(
            f"the {role} {type(module).__name__} fails on {' and '.join(map(described, inputs))} "
            f"({str(error).partition(chr(10))[0]}); make it fit that"
        ) from error


def described(value: object) -> str:
    return (
        f"the shape {list(value.shape)}"
        if isinstance(value, Tensor)
        else f"a {type(value).__name__}"
    )


def _attribute(owner: Any, path: str) -> Any:
    return functools.reduce(lambda part, name: getattr(part, name, None), path.split("."), owner)


def import_module(name: str, role: str) -> ModuleType:
    """The last parts of `name` may be attributes, as a package may rename its modules."""
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{name!r} is neither a module nor a .py file; use MODULE:CALLABLE")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        missing = error.name or ""
        if not f"{name}.".startswith(f"{missing}."):
            raise  # the module is there, and one of its own imports failed
        parent = missing.rpartition(".")[0]
        if parent and (inner := _attribute(sys.modules[parent], name[len(parent) + 1 :])):
            return inner
        if parent:
            found = pkgutil.iter_modules(getattr(sys.modules[parent], "__path__", []), f"{parent}.")
            raise unknown(f"{role} module", name, [module.name for module in found]) from error
        raise UsageError(
            f"no module named {missing!r}; install it, or name your file as FILE.py:CALLABLE"
        ) from error
