"""Getting files onto the disk, and noticing their damage."""

import os
import zipfile
from pathlib import Path


def flush(file: Path) -> None:
    """So that it outlasts a failure of the power."""
    with file.open("r+b") as written:
        os.fsync(written.fileno())


def is_intact(file: Path) -> bool:
    """By the checksums in a file of `torch.save`, which `torch.load` doesn't look at."""
    with zipfile.ZipFile(file) as archive:
        return archive.testzip() is None


def cause_of(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
