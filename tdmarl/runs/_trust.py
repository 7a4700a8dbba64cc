"""Running no code that someone else's run folder names, unless the user agrees."""

import contextlib
import contextvars
import importlib.metadata
import os
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from tdmarl._utils import code_file
from tdmarl.config import Reference, flat_options
from tdmarl.errors import UsageError
from tdmarl.runs._folder import RunFolder
from tdmarl.runs._known_code import code_of, is_known, remember

# The roles of the code that each use of a run needs.
OF_A_PLAYER = ("algo", "encoder", "comm", "transforms", "type")
TO_LOAD = (*OF_A_PLAYER, "env", "policy")
TO_TRAIN = (*TO_LOAD, "hooks", "against", "ray_address")

_IS_ASKED = contextvars.ContextVar("trust_code", default=False)
_ENV_PACKAGES = r"(gym|gymnasium|pettingzoo|tdmarl|torchrl|vmas)\b"


@contextlib.contextmanager
def trusting(trust_code: bool) -> Iterator[None]:
    """Within this, with `trust_code`, the code of each run that is opened becomes trusted."""
    token = _IS_ASKED.set(trust_code or _IS_ASKED.get())
    try:
        yield
    finally:
        _IS_ASKED.reset(token)


def check_trust(run: RunFolder, roles: Collection[str]) -> None:
    """Refuse a run whose code in these roles the user has neither trained with nor agreed to."""
    code = code_of(run.with_copies(run.read_config(), quiet=True))
    unknown = [
        each
        for each in code
        if each.role in roles
        and not is_known(each)
        and not (run.format_version() < 3 and _seems_own(each, run) and _began_with(each, run))
    ]
    if unknown and (
        _IS_ASKED.get() or os.environ.get("TDMARL_TRUST_CODE", "").lower() in ("1", "true")
    ):
        remember(code)
    elif unknown:
        names = ", ".join(f"{each.name} ({each.role})" for each in unknown)
        raise UsageError(
            f"the run {str(run.path)!r} names code that you haven't run before: {names}; read it, "
            "and if you trust it, add --trust_code true, or trust_code=True in Python"
        )


def _began_with(code: Reference, run: RunFolder) -> bool:
    """Whether the checkpoint is as old as the run says, and names this code, wherever it was."""
    whole = RunFolder(run.path)  # a best or past policy is only weights
    text = whole.read("training")["training"].get("config") if whole.checkpoint() else None
    if text is None:  # format 1 keeps none
        return True
    options = flat_options(text)
    return "defaults_version" not in options and os.path.basename(code.name) in repr(options)


def _seems_own(code: Reference, run: RunFolder) -> bool:
    """Runs of earlier formats left no digests, so this goes by what the code is and where.

    It must be the user's file outside the run folder, or an installed package for RL envs.
    """
    where, _, attribute = code.name.removeprefix("gym/").rpartition(":")
    if code.role == "ray_address":
        return code.name.partition(":")[0] in ("auto", "localhost", "127.0.0.1")
    if where.endswith(".py") and not os.path.isabs(where):  # a run stores full paths
        return False
    if (found := code_file(where)) is not None:
        is_mine = found[0].stat().st_uid == Path.home().stat().st_uid
        return is_mine and not found[0].is_relative_to(run.path.resolve()) and "." not in attribute
    if where.endswith(".py"):  # it is missing, which has an error of its own
        return True
    if (top := where.partition(".")[0]) in sys.stdlib_module_names or "." in attribute:
        return False
    packages = importlib.metadata.packages_distributions().get(top, ())
    needs = (x for name in packages for x in (name, *(importlib.metadata.requires(name) or ())))
    return any(re.match(_ENV_PACKAGES, name, re.IGNORECASE) for name in needs)
