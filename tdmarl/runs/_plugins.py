"""The copies that a run keeps of its plug-in files."""

import functools
import json
import sys
from collections.abc import Iterable
from pathlib import Path

from tdmarl._utils import ORIGINS, Origin, code_file, copied_files


class PluginCopies:
    """A numbered folder for each folder that the run's code comes from.

    It has the files that name a plug-in, and those that they import from there.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def _origins(self) -> dict[Path, Origin]:
        folders = (file.parent.resolve() for file in sorted(self.path.glob(f"*/{ORIGINS}")))
        return {folder: Origin.of(folder) for folder in folders}

    def keep(self, names: Iterable[str]) -> None:
        """Copy the code of these plug-ins, unless there is a copy. Installed packages get none."""
        for where in dict.fromkeys(name.rpartition(":")[0] for name in names):
            if self._copy_of(where) is not None or (found := code_file(where)) is None:
                continue
            path, root = found
            origins = self._origins()
            same = [
                x for x, own in origins.items() if own.root == str(root) and _is_current(x, own)
            ]
            folder = same[0] if same else self.path / str(len(origins))
            for relative, source in copied_files(path, root).items():
                (folder / relative).parent.mkdir(parents=True, exist_ok=True)
                (folder / relative).write_bytes(source)
            entries = origins[folder].entries if same else {}
            origin = Origin(str(root), entries | {where: path.relative_to(root).as_posix()})
            (draft := folder / f".{ORIGINS}").write_text(json.dumps(origin._asdict()), "utf-8")
            draft.replace(folder / ORIGINS)

    def _copy_of(self, where: str) -> tuple[Path, Origin] | None:
        return next((pair for pair in self._origins().items() if where in pair[1].entries), None)

    def name_to_run(self, name: str) -> str:
        """That of the plug-in's copy, if the original is no longer the same; or else `name`."""
        where, _, attribute = name.rpartition(":")
        if (found := self._copy_of(where)) is None:
            return name
        folder, origin = found
        now = code_file(where)
        if now is not None and str(now[1]) == origin.root and _is_current(folder, origin):
            return name
        return f"{folder / origin.entries[where]}:{attribute}"

    def original_name(self, name: str) -> str:
        """The reverse of `name_to_run`."""
        where, _, attribute = name.rpartition(":")
        for folder, origin in self._origins().items():
            for original, relative in origin.entries.items():
                if str(folder / relative) == where:
                    return f"{original}:{attribute}"
        return name


def _is_current(folder: Path, origin: Origin) -> bool:
    pairs = ((copy, Path(origin.root, copy.relative_to(folder))) for copy in folder.rglob("*.py"))
    return all(own.is_file() and own.read_bytes() == copy.read_bytes() for copy, own in pairs)


@functools.cache
def say_copy_is_used(original: str, copy: str) -> None:
    """Once for each file."""
    print(
        f"tdmarl: {original} or a file that it imports has changed or is gone, so the run uses its "
        f"own copy, {copy}; to change the run's code, edit that",
        file=sys.stderr,
    )
