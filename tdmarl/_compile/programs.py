"""Code that pauses wherever it has tensor work, so that many runs can do theirs together.

Such code is a generator, a `Program`. A single run drives it with `run`, and `run_together` drives
many. A method that is marked `@staged` is written as a program, but can be called and replaced like
any other method.
"""

import functools
from collections.abc import Callable, Generator
from typing import ParamSpec, Protocol, TypeVar

from torch import Tensor

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Task(Protocol):
    def alone(self) -> list[Tensor]:
        """Do the work for one run."""


# It yields its work, and is sent the outputs. At the end of an iteration it yields `None`, and
# runs that train together wait for each other there.
Program = Generator[Task | None, list[Tensor], _T]

_PROGRAMS: dict[object, Callable[..., Program[object]]] = {}


def run(program: Program[_T]) -> _T:
    """Drive a single program to its end."""
    resume: Callable[[], Task | None] = program.__next__
    try:
        while True:
            work = resume()
            try:
                resume = functools.partial(program.send, [] if work is None else work.alone())
            except BaseException as error:
                resume = functools.partial(program.throw, error)
    except StopIteration as end:
        return end.value


def staged(program: Callable[_P, Program[_T]]) -> Callable[_P, _T]:
    """A method that runs `program` to its end. Another program calls it through `stage`."""

    @functools.wraps(program)
    def method(*arguments: _P.args, **options: _P.kwargs) -> _T:
        return run(program(*arguments, **options))

    _PROGRAMS[method] = program
    return method


def stage(method: Callable[_P, _T], *arguments: _P.args, **options: _P.kwargs) -> Program[_T]:
    """Call a bound method as a part of this program. One that isn't `@staged` is simply called."""
    program = _PROGRAMS.get(getattr(method, "__func__", None))
    if program is None:
        return method(*arguments, **options)
    return (yield from program(method.__self__, *arguments, **options))  # type: ignore[attr-defined,return-value]
