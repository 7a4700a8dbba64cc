"""Running no code that someone else's run folder names, unless the user agrees."""

import contextlib
import contextvars
import os
from collections.abc import Collection, Iterator

from tdmarl.errors import UsageError
from tdmarl.runs._folder import RunFolder
from tdmarl.runs._known_code import code_of, is_known, remember
from tdmarl.runs._migrations import State, is_trusted_without_digest

# The roles of the code that each use of a run needs.
OF_A_PLAYER = ("algo", "encoder", "comm", "transforms", "type")
TO_LOAD = (*OF_A_PLAYER, "env", "policy")
TO_TRAIN = (*TO_LOAD, "hooks", "against", "ray_address")

_IS_ASKED = contextvars.ContextVar("trust_code", default=False)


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

    def read_training() -> State | None:
        whole = RunFolder(run.path)  # a best or past policy is only weights
        return whole.read("training")["training"] if whole.checkpoint() else None

    code = code_of(run.with_copies(run.read_config(), quiet=True))
    unknown = [
        each
        for each in code
        if each.role in roles
        and not is_known(each)
        and not is_trusted_without_digest(each, run.path, run.format_version(), read_training)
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
