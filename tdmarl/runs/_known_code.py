"""The code that the user has trained with or agreed to, as digests in the user's state folder.

A run folder can't vouch for itself, since whoever wrote it could have written anything in it.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from tdmarl._utils import code_file, copied_files
from tdmarl.config import Config, Reference, references

# Our own classes and torch's need no trust, where only a subclass of the role's base is taken.
_PARTS = (
    r"(tdmarl\.(algorithms|comm_models|trainers|transforms)(\.\w+)?|torch\.nn(\.modules\.\w+)?"
    r"|torchrl\.envs(\.transforms(\.\w+)?)?|torchrl\.trainers(\.trainers)?):\w+"
)
_FREE = dict.fromkeys(("algo", "encoder", "comm", "transforms", "hooks"), _PARTS) | {
    "env": r"tdmarl\.tasks(\.\w+)?:[A-Z]\w+",
    "type": r"builtins:dict|collections:OrderedDict|numpy:(bool|str_|(float|u?int)\d+)",
}


def _store() -> Path:
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(home, "tdmarl", "trusted")


def code_of(config: Config) -> list[Reference]:
    """All that it names which needs trust, and any cluster that it joins."""
    cluster = [Reference("ray_address", config.ray_address)] if config.ray_address else []
    found = [*references(config), *cluster]
    return [x for x in found if not re.fullmatch(_FREE.get(x.role, ""), x.name)]


def _digests(code: Reference) -> list[str]:
    """Of a user's files, by their content, so that they may move. Of all else, by its name."""
    where, _, attribute = code.name.rpartition(":")
    parts = [code.name.encode()]
    if code.role != "ray_address" and (found := code_file(where)) is not None:
        parts = [attribute.encode() + b":" + found[0].read_bytes(), *copied_files(*found).values()]
    return [hashlib.sha256(part).hexdigest() for part in parts]


def is_known(code: Reference) -> bool:
    return all((_store() / digest).exists() for digest in _digests(code))


def remember(code: Iterable[Reference]) -> None:
    with contextlib.suppress(OSError):  # without a state folder, the user is asked each time
        for digest in (digest for each in code for digest in _digests(each)):
            _store().mkdir(parents=True, exist_ok=True, mode=0o700)
            (_store() / digest).touch()
