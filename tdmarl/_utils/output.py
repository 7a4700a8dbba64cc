"""Files that a command writes for the user."""

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from tdmarl.errors import UsageError


def checked_output(path: str | Path, suffixes: Collection[str]) -> Path:
    path = Path(path).expanduser()
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"can't write {str(path)!r}; end its name in {' or '.join(suffixes)}")
    return path


@contextlib.contextmanager
def replacing(path: Path, tag: str = "") -> Iterator[Path]:
    """A file to write, which takes the place of `path` once it is whole.

    Drafts that exist side by side need a `tag` each.
    """
    draft = path.absolute().with_name(f".tdmarl-{os.getpid()}-{tag}{path.suffix.lower()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()
        try:
            yield draft
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"can't write {str(path)!r} ({error}); choose another place") from error
