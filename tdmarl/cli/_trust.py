"""The flag --trust_code, which every command takes."""

import contextlib

from tdmarl.errors import chosen
from tdmarl.runs import trusting


def as_asked(arguments: list[str]) -> contextlib.AbstractContextManager[None]:
    """Takes the flag out of `arguments`. It is no option of a run, so no config file can set it."""
    for i, word in enumerate(arguments):
        flag, equals, value = word.partition("=")
        if flag == "--trust_code":
            value = value if equals else "".join(arguments[i + 1 : i + 2])
            del arguments[i : i + 2 - bool(equals)]
            return trusting(chosen("value of --trust_code:", value, ("true", "false")) == "true")
    return trusting(False)
