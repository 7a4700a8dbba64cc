"""Choosing the subcommand, and reporting bad input."""

import contextlib
import sys
import warnings
from collections.abc import Iterator, Sequence

import tdmarl
from tdmarl.cli import _check, _crossplay, _eval, _export, _plan, _plot, _report, _sweep, _train
from tdmarl.errors import UsageError, chosen

_COMMANDS = {
    "train": _train,
    "sweep": _sweep,
    "plan": _plan,
    "check": _check,
    "eval": _eval,
    "crossplay": _crossplay,
    "plot": _plot,
    "report": _report,
    "export": _export,
}


@contextlib.contextmanager
def _one_line_warnings() -> Iterator[None]:
    usual = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"tdmarl: warning: {message}\n"
    try:
        yield
    finally:
        warnings.formatwarning = usual


@contextlib.contextmanager
def _explaining_memory() -> Iterator[None]:
    """For sizes that are each within their limit, and too large together."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        signs = "can't allocate memory", "bad_alloc", "out of memory"
        if not isinstance(error, MemoryError) and not any(sign in str(error) for sign in signs):
            raise
        raise UsageError(
            "the memory ran out; lower num_envs, batch.size, minibatch or the model's size"
        ) from error


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. Returns the exit status: 2 for bad input, 130 if interrupted."""
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        print("usage: tdmarl COMMAND [options]    (tdmarl COMMAND --help lists them)\n")
        for name, module in _COMMANDS.items():
            print(f"  {name:<9} {module.__doc__}")
        return 0
    if command == "--version":
        print(f"tdmarl {tdmarl.__version__}")
        return 0
    try:
        with _one_line_warnings(), _explaining_memory():
            return _COMMANDS[chosen("command", command, _COMMANDS)].run(arguments)
    except UsageError as error:
        print("tdmarl: error:", *str(error).splitlines(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
