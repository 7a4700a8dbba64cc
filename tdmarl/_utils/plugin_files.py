"""Running the file of a plug-in: the user's own, or the copy that a run has kept of it."""

import ast
import contextlib
import functools
import importlib.abc
import importlib.util
import json
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle

from tdmarl.errors import UsageError, unknown

ORIGINS = "origin.json"  # in a folder of copies


class Origin(NamedTuple):
    """Where a folder of copies comes from.

    Attributes:
        root: the folder of the originals.
        entries: by each file or module that names a plug-in, its path within both folders.
    """

    root: str
    entries: dict[str, str]

    @classmethod
    def of(cls, folder: Path) -> "Origin":
        try:
            return cls(**json.loads((folder / ORIGINS).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise UsageError(f"{folder / ORIGINS} is damaged; restore it from a copy") from error


# By the name of a module that workers get by value: the path and the source of its plug-in's file.
_SOURCES: dict[str, tuple[Path, bytes]] = {}


def is_installed(path: Path) -> bool:
    homes = (sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib"))
    return "site-packages" in path.parts or any(
        path.is_relative_to(Path(x).resolve()) for x in homes
    )


def code_file(where: str) -> tuple[Path, Path] | None:
    """The user's file that a plug-in's file or module is, and the folder that it imports from.

    It is `None` for an installed or missing one. No code is run.
    """
    if where.endswith(".py"):
        path = Path(where).expanduser().resolve()
        return (path, folder_of_copies(path) or path.parent) if path.is_file() else None
    top, *inner = where.split(".")
    with contextlib.suppress(ImportError, ValueError):
        if top != "tdmarl" and (spec := importlib.util.find_spec(top)) is not None:
            folders = list(spec.submodule_search_locations or ())
            root = Path(folders[0] if folders else spec.origin or "/").resolve().parent
            file = _module_file(root, [top, *inner])
            return None if file is None or is_installed(file) else (file, root)
    return None


def _module_file(root: Path, parts: list[str]) -> Path | None:
    paths = root.joinpath(*parts, "__init__.py"), root.joinpath(*parts[:-1], f"{parts[-1]}.py")
    return next(filter(Path.is_file, paths), None)


def folder_of_copies(path: Path) -> Path | None:
    """The one that `path` is in, if any."""
    found = (x for x in path.parents if x.parent.name == "plugins" and (x / ORIGINS).is_file())
    return next(found, None)


def copied_files(path: Path, root: Path) -> dict[Path, bytes]:
    """A file, and all that it imports from `root`, however indirectly, by their paths in `root`."""
    found, waiting = dict[Path, bytes](), [path]
    for file in waiting:
        if (relative := file.relative_to(root)) not in found:
            found[relative] = file.read_bytes()
            for parts in [relative.parts[:-1], *_imports(found[relative], relative.parts[:-1])]:
                modules = (
                    list(parts[:n]) for n in range(1, len(parts) + 1) if parts[0] != "tdmarl"
                )
                waiting += filter(None, (_module_file(root, each) for each in modules))
    return found


@functools.lru_cache(256)
def _imports(source: bytes, package: tuple[str, ...]) -> list[tuple[str, ...]]:
    found: list[tuple[str, ...]] = []
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                found += [tuple(each.name.split(".")) for each in node.names]
            elif isinstance(node, ast.ImportFrom):
                start = package[: len(package) + 1 - node.level] if node.level else ()
                module = (*start, *filter(None, (node.module or "").split(".")))
                found += [(*module, each.name) for each in node.names]
    return found


def load_file(path: Path, role: str, *, may_be_imported: bool = False) -> ModuleType:
    """With `may_be_imported`, a plug-in's own import of it serves, so classes are the same."""
    if not path.is_file():
        if siblings := [str(sibling) for sibling in path.parent.glob("*.py")]:
            raise unknown(f"{role} file", str(path), siblings)
        raise UsageError(f"{role} file {str(path)!r} doesn't exist; check the path")
    full = path.resolve()
    try:
        if (folder := folder_of_copies(full)) is not None:
            files = tuple((x, x.read_bytes()) for x in sorted(folder.rglob("*.py")))
            return _copies(folder, files).load(full, may_be_imported)
        imported = sys.modules.get(path.stem) if may_be_imported else None
        if (
            imported is not None
            and Path(getattr(imported, "__file__", None) or "").resolve() == full
        ):
            return imported
        return _run_file(full, full.read_bytes())
    except SyntaxError as error:
        raise UsageError(
            f"{role} file {str(path)!r} isn't valid Python ({error}); mend it"
        ) from error


def _run(name: str, path: Path, source: bytes) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # like a script, it may import the files beside it
    exec(compile(source, path, "exec"), vars(module))
    return module


@functools.cache
def _run_file(path: Path, source: bytes) -> ModuleType:
    known = set(sys.modules)
    module = _run(f"_tdmarl_plugin_{abs(hash((path, source)))}", path, source)
    # Workers, on other machines too, get the code itself: of the file, and of those beside it.
    for name in {
        module.__name__,
        *(name for name in sys.modules.keys() - known if "." not in name),
    }:
        file = Path(getattr(sys.modules[name], "__file__", None) or "")
        if path.parent == (file.parent if file.name == "__init__.py" else file).parent:
            send_by_value(sys.modules[name], path, source)
    return module


def send_by_value(module: ModuleType, path: Path, source: bytes) -> None:
    """Workers get the module's code, and first run the top level of the file `path`."""
    cloudpickle.register_pickle_by_value(module)
    _SOURCES[module.__name__] = path, source


def sources_of(modules: Iterable[str]) -> list[tuple[Path, bytes]]:
    """What `run_top_level` needs in a worker that gets code of these modules."""
    return list(dict.fromkeys(_SOURCES[name] for name in modules if name in _SOURCES))


def run_top_level(path: Path, source: bytes) -> None:
    """For its effects, such as an env that it registers."""
    # On another machine, the files beside it may be missing. Their code comes by value.
    with contextlib.suppress(*() if path.exists() else (ImportError,)):
        _run_file(path, source)


class _Copies(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports from a folder of copies, apart from any originals that this process has imported.

    Each module's `__file__` is that of its original, so it finds the data files beside that.
    """

    def __init__(self, folder: Path, files: tuple[tuple[Path, bytes], ...]) -> None:
        self._folder, self._origin, self._sources = folder, Origin.of(folder), dict(files)
        self._paths = {self._name(path): path for path in self._sources}
        self._imported: dict[str, ModuleType] = {}
        self._entries: dict[Path, ModuleType] = {}

    def _name(self, path: Path) -> str:
        return ".".join(path.relative_to(self._folder).with_suffix("").parts).removesuffix(
            ".__init__"
        )

    def _original(self, path: Path) -> Path:
        return Path(self._origin.root, path.relative_to(self._folder))

    def load(self, path: Path, may_be_imported: bool) -> ModuleType:
        name = self._name(path)
        is_module = any(
            not x.endswith(".py") and self._folder / own == path
            for x, own in self._origin.entries.items()
        )
        with self._importing():
            if is_module or (may_be_imported and name in self._imported):
                return importlib.import_module(name)
            if path not in self._entries:
                source, original = self._sources[path], self._original(path)
                own = _run(f"_tdmarl_copy_{abs(hash((path, id(self))))}", original, source)
                send_by_value(own, original, source)
                self._entries[path] = own
            return self._entries[path]

    @contextlib.contextmanager
    def _importing(self) -> Iterator[None]:
        names = [name for name in self._paths if name not in sys.stdlib_module_names]
        others = {name: sys.modules.pop(name) for name in names if name in sys.modules}
        sys.modules.update(self._imported)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self._imported = {name: sys.modules.pop(name) for name in names if name in sys.modules}
            sys.modules.update(others)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._paths or name in sys.stdlib_module_names:
            return None
        original = self._original(self._paths[name])
        folders = [str(original.parent)] if original.name == "__init__.py" else None
        return importlib.util.spec_from_file_location(
            name, original, loader=self, submodule_search_locations=folders
        )

    def exec_module(self, module: ModuleType) -> None:
        path = self._paths[module.__name__]
        exec(compile(self._sources[path], path, "exec"), vars(module))
        cloudpickle.register_pickle_by_value(module)


_copies = functools.cache(_Copies)
